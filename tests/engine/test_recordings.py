"""Phi-3-vision and MiniCPM-V against outputs recorded from their publishers' own code.

`RECORDINGS` names a folder with, for each, a small `checkpoint/`, `images/` and `cases.json`.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from PIL import Image

from lensq.engine.request import ImagePart, Message, Request, Sampling
from tests.support.engine_driver import Driver
from tests.support.oracles import oracle

pytestmark = pytest.mark.slow

FOLDERS = sorted(Path(os.environ["RECORDINGS"]).glob("*/")) if "RECORDINGS" in os.environ else []
CASES = {
    f"{folder.name} {case['name']}": (folder, case)
    for folder in FOLDERS
    for case in json.loads((folder / "cases.json").read_text())
}


@cache
def driver_for(folder):
    return Driver(str(folder / "checkpoint"))


def parts_of(folder, content):
    if isinstance(content, str):
        return [content]
    return [
        x["text"]
        if "text" in x
        else ImagePart(Image.open(folder / x["image_url"]["url"]).convert("RGB"))
        for x in content
    ]


@pytest.mark.parametrize(("folder", "case"), CASES.values(), ids=CASES)
def test_a_recorded_case_matches_cold_and_warm(folder, case):
    driver = driver_for(folder)
    messages = [Message(x["role"], parts_of(folder, x["content"])) for x in case["messages"]]
    prompt = driver.input_processor.build(messages)
    folded = list(prompt.token_ids)
    for span in reversed(prompt.spans):
        folded[span.start : span.end] = [[-1, span.length]]
    assert folded == case["prompt_token_ids"]
    for _ in range(2):
        driver.engine.add(Request("case", prompt, Sampling(max_tokens=8, top_logprobs=5)))
        answer = driver.finish()["case"]
        assert answer.token_ids == case["greedy_token_ids"]
        assert answer.text == case["greedy_text"]
        for token, recorded in zip(answer.logprobs, case["top_logprobs"], strict=True):
            assert {x.token_id: x.logprob for x in token.top} == pytest.approx(
                dict(recorded), abs=1e-3
            )


@pytest.mark.parametrize(("folder", "case"), CASES.values(), ids=CASES)
def test_the_tests_own_oracle_matches_the_recording(folder, case):
    messages = [Message(x["role"], parts_of(folder, x["content"])) for x in case["messages"]]
    own = oracle(str(folder / "checkpoint"))
    assert len(own.prompt(messages)) == case["prompt_token_count"]
    for logprobs, recorded in zip(own.logprobs(messages, 8), case["top_logprobs"], strict=True):
        assert {n: float(logprobs[n]) for n, _ in recorded} == pytest.approx(
            dict(recorded), abs=1e-3
        )
