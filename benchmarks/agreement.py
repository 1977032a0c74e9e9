"""How often a precision picks float32's token, when it is led along float32's own answers."""

import argparse
from collections.abc import Iterable
from copy import copy
from pathlib import Path
from statistics import mean
from typing import Self

from PIL import Image

from benchmarks.throughput import MODEL
from benchmarks.timing import answer_all, start_engine
from benchmarks.workloads import QUESTIONS, WORKLOADS
from examples.photos import photo_paths
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.request import ImagePart, Logprob, Message, RequestOutput, Sampling

SAMPLING = Sampling(max_tokens=64, top_logprobs=1)


class Lead:
    """A token mask that allows one answer. Logprobs come from before any mask."""

    def __init__(self, token_ids: list[int], vocabulary: int) -> None:
        self._left, self._bytes = token_ids, -(-vocabulary // 8)

    def allowed(self) -> bytes:
        return (1 << self._left[0]).to_bytes(self._bytes, "little")

    def take(self, token_id: int) -> bool:
        self._left = self._left[1:]
        return not self._left

    def ahead(self, drafts: list[int]) -> list[bytes]:
        return []

    def forced(self) -> list[int]:
        return []

    def copy(self) -> Self:
        return copy(self)


def report(model: str, images: Iterable[Path], dtype: str, quantize: str | None) -> None:
    checkpoint = Checkpoint(model)
    engine, input_processor = start_engine(checkpoint, dtype="float32")
    prompts = [
        input_processor.build([Message("user", [ImagePart(image, "low"), question])])
        for image in (Image.open(path).convert("RGB") for path in images)
        for question in (*WORKLOADS["caption"].questions, *QUESTIONS)
    ]
    exact, size = answer_all(engine, prompts, SAMPLING), engine.vocabulary.size
    print(f"\n{'against float32':18}{'tokens':>7}{'same first choice':>19}{'logprob error':>15}")
    for eight_bits in dict.fromkeys([None, quantize]):
        del engine  # the next takes what memory is free
        engine, _ = start_engine(checkpoint, dtype=dtype, quantize=eight_bits)
        led = answer_all(engine, prompts, SAMPLING, lambda n: Lead(exact[n].token_ids, size))
        pairs = list(zip(_tokens(exact), _tokens(led), strict=True))
        same = mean(ours.top[0].token_id == right.token_id for right, ours in pairs)
        error = mean(abs(ours.logprob - right.logprob) for right, ours in pairs)
        print(f"{engine.runtime.precision:18}{len(pairs):7}{same:19.1%}{error:15.4f}", flush=True)


def _tokens(answers: list[RequestOutput]) -> list[Logprob]:
    return [token for answer in answers for token in answer.logprobs or ()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--images", type=Path, nargs="+", default=photo_paths())
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantize")
    options = parser.parse_args()
    report(options.model, options.images, options.dtype, options.quantize)


if __name__ == "__main__":
    main()
