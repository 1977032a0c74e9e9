"""Schema trials whose compiler misbehaves."""

import os

from lensq.grammar import trial
from lensq.infra.processes import python_module
from lensq.infra.sandbox import SandboxPool

# As sitecustomize.py, it makes a trial do what its schema's title says, and list each title.
FRAGILE_COMPILER = """import json, os, pathlib, signal
from lensq.grammar import schemas
from lensq.protocol import answer_forms

def check(schema):
    title = json.loads(schema)["title"]
    with pathlib.Path(__file__).with_name("tried").open("a") as tried:
        print(title, file=tried)
    while title == "hang":
        pass
    if title == "grow":
        bytearray(2**30)
    if title in ("crash", "killed"):
        os.kill(os.getpid(), signal.SIGSEGV if title == "crash" else signal.SIGKILL)

answer_forms.SCHEMA_SECONDS, schemas.check = 0.5, check
"""


def fresh_trials(folder, monkeypatch):
    """Forget all verdicts, and start new sandboxes, which run the folder's sitecustomize.py."""
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{os.environ.get('PYTHONPATH', folder)}")
    command = python_module(trial.__name__)
    sandboxes = SandboxPool(trial.SANDBOXES, command, trial.REPLIES, trial.MEMORY_BYTES)
    monkeypatch.setattr(trial, "_sandboxes", sandboxes)
    trial.schema_fault.cache_clear()
