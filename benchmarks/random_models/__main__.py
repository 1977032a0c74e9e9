"""Write a model with a published checkpoint's small files, and random weights of its full size."""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import PUBLISHED, TINY
from lensq.engine.checkpoint import SMALL_FILES, Checkpoint


def main() -> None:
    parser, specs = argparse.ArgumentParser(description=__doc__), PUBLISHED | TINY
    parser.add_argument("size", choices=specs)
    parser.add_argument("small_files", help="a folder or a name on the hub, of that size")
    parser.add_argument("output", type=Path, help="a new folder")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists already")
    source = Checkpoint(options.small_files).folder
    options.output.mkdir(parents=True)
    for path in (path for pattern in SMALL_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, options.output / path.name)
    with tempfile.TemporaryDirectory() as unused:
        RandomCheckpoint(Path(unused), specs[options.size]).save(folder=options.output)


if __name__ == "__main__":
    main()
