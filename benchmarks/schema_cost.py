"""What a JSON schema costs: `python -m benchmarks.schema_cost [MODEL]`.

The same photos are answered with a ten-field schema, and then freely for as many tokens. Times are
CPU time, with the prompts already in the cache, so that the images do not hide the cost.
"""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from examples.photos import photo_paths
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.engine import Engine
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.options import EngineOptions
from lensq.engine.request import (
    ImagePart,
    Message,
    Prompt,
    Request,
    RequestOutput,
    Sampling,
    TokenMask,
)
from lensq.grammar.masks import Grammars

TEXT = {"type": "string", "maxLength": 60}
FIELDS = {
    "main_subject": TEXT,
    "setting": {"enum": ["indoors", "outdoors", "outer space"]},
    "number_of_people": {"type": "integer", "minimum": 0, "maximum": 99},
    "contains_animal": {"type": "boolean"},
    "contains_text": {"type": "boolean"},
    "dominant_colour": TEXT,
    "time_of_day": {"enum": ["day", "night", "unknown"]},
    "visible_objects": {"type": "array", "items": TEXT, "maxItems": 3},
    "image_quality": {"enum": ["sharp", "blurry"]},
    "short_caption": TEXT,
}
SCHEMA = json.dumps({"type": "object", "properties": FIELDS, "required": [*FIELDS]}).encode()
QUESTION = f"Describe the image as JSON with the fields {', '.join(FIELDS)}."
ROUNDS = 3  # the two sides take turns, and each counts its best
COPIES = 3  # of each photo, so that steps have a batch


def prompts_for(checkpoint: Checkpoint) -> list[Prompt]:
    input_processor = InputProcessor(checkpoint)
    parts = (ImagePart(Image.open(path).convert("RGB"), "low") for path in photo_paths())
    return [input_processor.build([Message("user", [part, QUESTION])]) for part in parts]


def run(
    engine: Engine, rows: Sequence[tuple[Prompt, Sampling, TokenMask | None]]
) -> tuple[list[RequestOutput], float]:
    """The answers in order, and the CPU seconds."""
    started, answers = time.process_time(), {}
    for n, (prompt, sampling, mask) in enumerate(rows):
        engine.add(Request(str(n), prompt, sampling), mask)
    while engine.busy:
        for outcome in engine.step():
            if not isinstance(outcome, RequestOutput):
                raise RuntimeError(outcome.error.message)
            answers[int(outcome.id)] = outcome
    return [answers[n] for n in range(len(rows))], time.process_time() - started


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    checkpoint = Checkpoint(model)
    engine = Engine(checkpoint, EngineOptions())
    grammars, prompts = Grammars(engine.vocabulary), prompts_for(checkpoint) * COPIES
    run(engine, [(prompt, Sampling(max_tokens=2), grammars.mask(SCHEMA)) for prompt in prompts])
    # Logprobs make every token take a step.
    for name, logprobs in (("forced tokens fed at once", None), ("a step for every token", 0)):
        held = Sampling(top_logprobs=logprobs)
        bound, free = list[float](), list[float]()
        for _ in range(ROUNDS):
            answers, seconds = run(engine, [(x, held, grammars.mask(SCHEMA)) for x in prompts])
            lengths = [len(answer.token_ids) for answer in answers]
            bound.append(sum(lengths) / seconds)
            rows = [
                (prompt, replace(held, max_tokens=length, ignore_eos=True), None)
                for prompt, length in zip(prompts, lengths, strict=True)
            ]
            free.append(sum(lengths) / run(engine, rows)[1])
        print(f"{name}: {max(bound):.0f} tokens/s with the schema, {max(free):.0f} without")


if __name__ == "__main__":
    main(*sys.argv[1:])
