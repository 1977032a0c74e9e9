"""`lensq run` with the instant model, where it does not matter what the model says."""

from pathlib import Path

IN_EVERY_PYTHON = """import sys
if "run" in sys.orig_argv[2:4] and "--url" not in sys.orig_argv:
    from benchmarks import instant
    instant.replace_children()
"""


def instant_env(folder):
    (folder / "sitecustomize.py").write_text(IN_EVERY_PYTHON)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}
