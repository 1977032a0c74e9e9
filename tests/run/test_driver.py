"""The driver as Python calls it, with the tiny model in place of a command line."""

import asyncio
from contextlib import closing

import pytest

from lensq.infra.settings import Settings
from lensq.protocol.recipe import Recipe
from lensq.run.driver import Run
from lensq.run.local import LocalExecutor
from lensq.run.work import Observer
from lensq.workers.model_choice import ModelChoice
from tests.support.documents import tiff_of
from tests.support.samples import Picture


class Recorder(Observer):
    """Serves as both the sink and the observer."""

    def __init__(self):
        self.texts, self.messages, self.resumed, self.total = {}, [], 0, 0

    def write(self, line):
        self.texts[line.input.rpartition("/")[2], line.page] = line.text

    def notify(self, message):
        self.messages.append(message)

    def expect(self, rows):
        self.total += rows

    def count(self, line, resumed):
        self.resumed += resumed


@pytest.fixture(scope="module")
def executor(tiny):
    choice = ModelChoice(model=str(tiny), device="cpu", dtype="float32")
    with closing(LocalExecutor(choice, Settings())) as executor:
        yield executor


@pytest.fixture
def run(executor, tmp_path):
    (inputs := tmp_path / "in").mkdir()
    (inputs / "a.png").write_bytes(Picture(8, 8).png())
    (inputs / "b.tif").write_bytes(tiff_of(*(Picture(8, 8, n).image() for n in (1, 2))))

    def run():
        seen, recipe = Recorder(), Recipe(max_tokens=2, detail="low")
        Run([str(inputs)], recipe, tmp_path / "data", seen, observer=seen).execute(executor)
        return seen

    return run


def test_a_second_run_resumes_every_row_on_the_loaded_model_and_neither_prints(run, capsys):
    first, second = run(), run()
    assert first.texts.keys() == {("a.png", None), ("b.tif", 1), ("b.tif", 2)}
    assert first.resumed == 0
    assert second.texts == first.texts
    assert second.resumed == second.total == 3
    assert not [x for x in second.messages if x.startswith("Loading")]
    assert capsys.readouterr() == ("", "")


def test_only_a_documents_unanswered_page_is_answered(run, tmp_path):
    run()
    [second_page] = (tmp_path / "data").glob("answers/*/*-2")
    second_page.unlink()
    again = run()
    assert again.total == len(again.texts) == 3
    assert again.resumed == 2


def test_a_caller_may_have_an_event_loop_of_its_own(run):
    async def as_in_a_notebook():
        return run()

    assert len(asyncio.run(as_in_a_notebook()).texts) == 3
