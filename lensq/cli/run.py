"""`lensq run`: find the files, answer them, and write a line for each as it finishes."""

import asyncio
import json
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from lensq.cli.progress import Progress, say
from lensq.cli.setup import CommandError
from lensq.infra.folder_store import DRAFTS, FolderStore
from lensq.infra.settings import default_data_dir
from lensq.jobs.completion import ChatCompletion
from lensq.jobs.errors import Problem
from lensq.jobs.image_sources import is_s3
from lensq.jobs.inputs import Finder, Input
from lensq.jobs.recipe import Recipe
from lensq.workers.local_run import ANSWERS, Report, answer_files
from lensq.workers.model_choice import Loaded, ModelChoice

FIELDS = ("input", "text", "error", "finish_reason")


class Lines:
    def __init__(self, file: TextIO, progress: Progress) -> None:
        self._file, self._progress = file, progress
        self._lock = threading.Lock()

    def write(self, name: str, outcome: ChatCompletion | Problem, resumed: bool) -> None:
        line: dict[str, object] = dict.fromkeys(FIELDS) | {"input": name}
        if isinstance(outcome, Problem):
            line["error"] = outcome.model_dump()
        else:
            choice = outcome.choices[0]
            line |= {"text": choice.message.content, "finish_reason": choice.finish_reason}
        with self._lock:
            with self._progress.hidden(self._file):
                print(json.dumps(line), file=self._file, flush=True)
            self._progress.count(failed=isinstance(outcome, Problem), resumed=resumed)


def run_files(
    names: list[str],
    recipe: Recipe,
    choice: ModelChoice,
    data_dir: Path | None,
    output: Path | None,
) -> int:
    """Returns how many files failed."""
    data_dir = data_dir or default_data_dir()
    if output:
        _check_output(output)
    files = _find(names, [data_dir, data_dir / ANSWERS, data_dir / DRAFTS, *filter(None, [output])])
    store, progress = FolderStore(data_dir), Progress(len(files))
    say(f"Loading {choice.model}")
    with ExitStack() as stack:

        def on_loaded(loaded: Loaded) -> Report:
            """Only now is an earlier output replaced, since its lines are about to come again."""
            say(f"Running on {loaded.device} in {loaded.dtype}")
            file = stack.enter_context(output.open("w")) if output else sys.stdout
            return Lines(file, stack.enter_context(progress)).write

        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        asyncio.run(answer_files(files, recipe, choice, store, on_loaded))
    return progress.failed


def _find(names: list[str], own_paths: list[Path]) -> list[Input]:
    local = [name for name in names if not is_s3(name)]
    if urls := [name for name in local if "://" in name]:
        raise CommandError(f"{urls[0]} is not a file, a folder or an s3:// URL")
    if local == names and not any(Path(name).exists() for name in names):
        raise CommandError(f"there is no such file or folder as {names[0]}")
    finder = Finder(own_paths)
    files = finder.find(names)
    if skipped := finder.skipped:
        say(f"Skipped {len(skipped):,} hidden or system files, such as {skipped[0]}")
    if not files:
        raise CommandError(f"there are no files in {', '.join(names)}")
    return files


def _check_output(output: Path) -> None:
    """`lensq run -o *.jpg` must not write over a photo."""
    if output.suffix.lower() == ".csv":
        raise CommandError("the output is JSON Lines, not CSV; name it .jsonl")
    if output.is_dir() or not output.parent.is_dir():
        raise CommandError(f"cannot write {output}: name a file in a folder that exists")
    if output.is_file() and output.stat().st_size and not _is_ours(output):
        raise CommandError(f"{output} is not an earlier output; remove it or name another")


def _is_ours(output: Path) -> bool:
    with output.open("rb") as file:
        try:
            return list(json.loads(file.readline(2**24))) == list(FIELDS)
        except (ValueError, TypeError):
            return False
