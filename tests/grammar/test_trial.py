import pytest

from lensq.grammar import trial
from lensq.grammar.trial import try_schema
from lensq.infra.store.base import BusyError
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe

# Each Python that starts runs it, and so the trial's child does.
SITE = """import os, pathlib, signal
for mark in sorted(pathlib.Path(__file__).parent.glob("kill-*"))[:1]:
    mark.unlink()
    os.kill(os.getpid(), signal.{name})
"""
ENDLESS = """from lensq.grammar import schemas
from lensq.protocol import answer_forms
answer_forms.SCHEMA_SECONDS = 1
schemas.check = lambda _: any(iter(int, 1))
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return Recipe(schema={"type": "object", "title": str(tmp_path)})


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_trials_that_are_killed_give_no_verdict(recipe, tmp_path, name):
    (tmp_path / "sitecustomize.py").write_text(SITE.format(name=name))
    for number in range(trial.TRIES + 1):
        (tmp_path / f"kill-{number}").touch()
    with pytest.raises(BusyError):
        try_schema(recipe)
    try_schema(recipe)
    assert [*tmp_path.glob("kill-*")] == []


def test_a_trial_that_runs_out_of_time_refuses_the_schema(recipe, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ENDLESS)
    with pytest.raises(JobError, match="too much time"):
        try_schema(recipe)
