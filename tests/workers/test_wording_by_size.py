"""What a small model and a larger one are told, from a request to the prompt's tokens."""

import json

import pytest

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs import input_processor
from lensq.protocol.chat import ChatRequest
from lensq.workers.adapter import prompt_task_of
from lensq.workers.preprocess.messages import Messages
from tests.support.samples import Picture

pytestmark = pytest.mark.slow

IMAGE = {"type": "image_url", "image_url": {"url": "https://images.example/a.png", "detail": "low"}}
SCHEMA = {"properties": {"shop": {"description": "Its name."}, "paid": {"enum": ["yes", "no"]}}}
FIELDS = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
YES_NO, PETS = {"labels": ["No.", "Yes."]}, {"labels": ["cat", "dog"]}
USUAL = "Q?\nChoices:\nA. cat\nB. dog\nC. none of these\nAnswer with the letter."


def told(model, fields, text="Q?", image_last=False):
    """What follows the image in the prompt and in each voter, with their letters."""
    checkpoint, content = Checkpoint(model), [IMAGE, {"type": "text", "text": text}]
    messages = [{"role": "user", "content": content[::-1] if image_last else content}]
    request = ChatRequest.model_validate({"messages": messages, **fields})
    task = prompt_task_of(request, [Picture(8, 8).png()], "")
    prompt = input_processor.InputProcessor(checkpoint).build(Messages(task.turns), task.hint)
    return [
        (checkpoint.tokenizer.decode(x.token_ids[x.spans[0].end + 1 :]).split("<")[0], x.letters)
        for x in (prompt, *prompt.voters)
    ]


def test_a_small_model_reads_labels_in_both_orders_and_with_no_list(real):
    assert told(real, PETS) == [
        (USUAL, "AB"),
        ("Q?\nChoices:\nA. cat\nB. dog\nAnswer with the letter.", "AB"),
        ("Q?\nChoices:\nA. dog\nB. cat\nAnswer with the letter.", "BA"),
        ("Q?\nGive a very brief answer.", ""),
    ]


def test_a_small_model_has_its_own_wording_for_yes_or_no_and_for_fields(real):
    assert told(real, YES_NO, "Q? \n") == [("Question: Q?\nAnswer yes or no.", "")]
    assert told(real, YES_NO, image_last=True) == [("Answer yes or no.", "")]
    assert told(real, YES_NO | {"format_hint": False}) == [("Q?", "")]
    assert told(real, FIELDS) == [(f"Q?\nFollow this JSON schema: {json.dumps(SCHEMA)}", "")]


def test_a_larger_model_gets_the_usual_hint_alone(real, monkeypatch):
    monkeypatch.setattr(input_processor, "SMALL_WIDTH", 0)
    assert told(real, PETS) == [(USUAL, "AB")]
    assert told(real, YES_NO) == [("Q?\nPlease answer yes or no.", "")]
    assert told(real, FIELDS)[0][0].startswith(
        'Q?\nReturn a JSON object with these keys:\n- "shop"'
    )
