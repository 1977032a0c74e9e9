"""What one job is, what a timing of some is, and images that no cache has seen."""

import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from PIL import Image

from lensq.engine.request import Detail, ImagePart, Message

PROMPT = "Describe this image in detail."
TOKENS = 64


@dataclass(frozen=True)
class Workload:
    detail: Detail

    def conversation(self, jpeg: bytes) -> list[Message]:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        return [Message("user", [ImagePart(image, self.detail), PROMPT])]


WORKLOADS = {"caption": Workload("low"), "tiled": Workload("auto")}


@dataclass(frozen=True)
class Timing:
    jobs: int
    seconds: float
    prompt_tokens: int
    answer_tokens: int

    @property
    def rate(self) -> float:
        return self.jobs / self.seconds


def require_same_tokens(timings: list[Timing]) -> None:
    per_job = {(x.prompt_tokens / x.jobs, x.answer_tokens / x.jobs) for x in timings}
    if len(per_job) > 1:
        raise SystemExit(f"the sides saw different numbers of tokens: {timings}")


def distinct_jpegs(sources: list[Image.Image]) -> Iterator[bytes]:
    """The sources in turn, each time cropped anew and slightly tinted, so that no tile repeats."""
    chance = random.Random(0)
    for n in count():
        source = sources[n % len(sources)]
        left, top, right, bottom = (chance.uniform(0, 0.08) for _ in range(4))
        width, height = source.size
        box = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
        tint = Image.frombytes("RGB", (8, 8), chance.randbytes(192)).resize(source.size)
        file = io.BytesIO()
        Image.blend(source.resize(source.size, box=box), tint, 0.06).save(file, "JPEG", quality=90)
        yield file.getvalue()
