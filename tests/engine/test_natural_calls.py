"""Calls as a new user makes them, on real weights, with answers that are known."""

import json

import pytest

from benchmarks.accuracy.__main__ import MODELS
from benchmarks.accuracy.asking import Asker
from benchmarks.accuracy.pictures import invoice, paint
from benchmarks.accuracy.tasks import TASKS
from examples.photos import photo_paths

pytestmark = pytest.mark.slow

ASTRONAUT, CAT, COFFEE, ROCKET, _ = (path.read_bytes() for path in photo_paths())


@pytest.fixture(scope="module", params=MODELS)
def asker(request):
    return Asker(request.param, "low")


@pytest.mark.parametrize("labels", [["yes", "no"], ["Yes.", "No."], ["YES", "NO"]])
def test_yes_and_no_mean_what_the_model_means(asker, labels):
    call = {"prompt": "Is there a cat in this picture?", "labels": labels}
    answers = asker.ask([(photo, call) for photo in (CAT, ROCKET, COFFEE)])
    assert [x.text for x in answers] == [labels[0], labels[1], labels[1]]
    assert min(x.label_coverage for x in answers) > 0.9


def test_lowercase_labels_name_each_photo(asker):
    call = {"prompt": "What is in this image?", "labels": ["astronaut", "cat", "coffee", "rocket"]}
    answers = asker.ask([(photo, call) for photo in (ASTRONAUT, CAT, COFFEE, ROCKET)])
    assert [x.text for x in answers] == call["labels"]


def test_a_description_says_what_a_field_holds():
    (picture,), task = paint(invoice, 1, 0), TASKS["invoice"]
    (answer,) = Asker(MODELS[1], "low").ask([(picture.png, task.natural(picture.facts))])
    expected = {"ref": "90795", "party": "Peter Novak", "deadline": "2026-05-20", "amount": 341}
    assert json.loads(answer.text) == expected
