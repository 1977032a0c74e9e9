import pytest

from lensq.grammar import trial
from lensq.grammar.trial import try_schema
from lensq.infra.store.base import BusyError
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from tests.support.schema_trials import FRAGILE_COMPILER, fresh_trials

# Each Python that starts runs it, and so the trial's child does.
SITE = """import os, pathlib, signal
for mark in sorted(pathlib.Path(__file__).parent.glob("kill-*"))[:1]:
    mark.unlink()
    os.kill(os.getpid(), signal.{name})
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    fresh_trials(tmp_path, monkeypatch)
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


@pytest.mark.parametrize("word", ["hang", "crash", "grow"])
def test_a_trial_that_reaches_a_limit_refuses_that_schema_alone(recipe, tmp_path, word):
    (tmp_path / "sitecustomize.py").write_text(FRAGILE_COMPILER)
    with pytest.raises(JobError, match="too much time or memory"):
        try_schema(Recipe(schema={"title": word}))
    try_schema(recipe)
