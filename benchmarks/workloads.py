"""What one job is, what a timing of some is, and images that no cache has seen."""

import base64
import io
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from PIL import Image

from lensq.engine.request import ImageDetail, ImagePart, Message

PHOTO_SIZE = (4032, 3024)
PAGE_DPI = 200
ASPECTS = ("sharpness", "exposure", "colour", "framing", "noise", "contrast", "subject", "depth")
RUBRIC = " ".join(
    f"For {aspect}, give {points} points if it is {word} across the whole of the picture."
    for aspect in ASPECTS
    for points, word in enumerate(("unusable", "poor", "fair", "good", "flawless"))
)
QUESTIONS = (
    "What is the main subject?",
    "Is there a person in this image?",
    "Which colours stand out?",
    "Was it taken indoors or outdoors?",
    "Does it show any text?",
    "How many objects are there?",
    "Where does the light come from?",
    "Suggest a title for it.",
)
FIELDS: dict[str, Any] = {
    "subject": {"type": "string", "maxLength": 30},
    "title": {"type": "string", "maxLength": 40},
    "setting": {"enum": ["indoors", "outdoors", "space", "unknown"]},
    "colour": {"enum": ["red", "orange", "green", "blue", "brown", "black", "white"]},
    "quality": {"enum": ["poor", "fair", "good"]},
    "people": {"type": "integer", "minimum": 0, "maximum": 99},
    "objects": {"type": "integer", "minimum": 0, "maximum": 99},
    "has_text": {"type": "boolean"},
    "has_animal": {"type": "boolean"},
    "is_photo": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    jobs: int  # in a round
    tokens: int = 64  # in an answer on average; or where the model ends it, at most
    detail: ImageDetail = "low"
    instruction: str = ""  # before the image
    questions: tuple[str, ...] = ("Describe this image in detail.",)
    schema: dict[str, Any] | None = None
    size: tuple[int, int] | None = None  # of each image, if not its source's
    pages: bool = False  # the images are a PDF's
    spread: float = 0.5  # how far the lengths reach to each side of `tokens`, as a share of it

    @property
    def ignore_eos(self) -> bool:
        return not (self.schema or self.pages)

    def conversation(self, jpeg: bytes) -> list[Message]:
        return Job(self, jpeg, self.questions[0], self.tokens).conversation()

    def images(self, sources: list[Image.Image], pdf: Path | None) -> Iterator[bytes]:
        if self.pages and pdf:
            return _pages(pdf)
        sources = [source.resize(self.size or source.size) for source in sources]
        return distinct_jpegs([*map(_with_grain, sources)] if self.size == PHOTO_SIZE else sources)

    def draw(self, jpegs: Iterator[bytes], jobs: int, edition: int = 0) -> list["Job"]:
        """Question by question through new images. Each edition's instruction is new too."""
        own = replace(self, instruction=self.instruction and f"{edition}. {self.instruction}")
        files = list(islice(jpegs, -(-jobs // len(self.questions))))
        asked = [(jpeg, question) for question in self.questions for jpeg in files]
        return [Job(own, *x, n) for x, n in zip(asked, self._lengths(jobs, edition), strict=False)]

    def _lengths(self, jobs: int, seed: int) -> list[int]:
        """Evenly spaced and shuffled, so their mean is exactly `tokens`."""
        step = self.ignore_eos * self.spread * self.tokens / max(1, jobs - 1)
        lengths = [self.tokens + round(step * n) for n in range(1 - jobs, jobs, 2)]
        return random.Random(seed).sample(lengths, jobs)


WORKLOADS = {
    "caption": Workload(64),
    "tiled": Workload(4, detail="auto"),
    "rubric": Workload(32, 8, instruction=RUBRIC, questions=("The total is:",)),
    "questions": Workload(128, 16, questions=QUESTIONS),
    "extract": Workload(32, 600, questions=("Describe this image as JSON.",), schema=SCHEMA),
    "photos": Workload(24, 16, size=PHOTO_SIZE),
    "qwen-caption": Workload(24, detail="auto", size=(640, 480)),
    "qwen-questions": Workload(32, 16, "auto", questions=QUESTIONS, size=(640, 480)),
    "qwen-long": Workload(6, 275, "auto", size=(832, 1088), spread=75 / 275),
    "pages": Workload(8, 3000, "auto", questions=("Convert this page to docling.",), pages=True),
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    jpeg: bytes
    question: str
    tokens: int

    def conversation(self) -> list[Message]:
        image = ImagePart(Image.open(io.BytesIO(self.jpeg)).convert("RGB"), self.workload.detail)
        return [
            Message("user", [x for x in (self.workload.instruction, image, self.question) if x])
        ]

    def body(self, model: str) -> dict[str, Any]:
        """As an OpenAI chat request."""
        own, url = self.workload, f"data:image/jpeg;base64,{base64.b64encode(self.jpeg).decode()}"
        content = [
            *([{"type": "text", "text": own.instruction}] if own.instruction else []),
            {"type": "image_url", "image_url": {"url": url, "detail": own.detail}},
            {"type": "text", "text": self.question},
        ]
        shape = {"type": "json_schema", "json_schema": {"name": "image", "schema": own.schema}}
        return {
            "model": model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": self.tokens,
            "ignore_eos": own.ignore_eos,
            **({"response_format": shape} if own.schema else {}),
            **({"stop_on_repetition": False} if own.pages else {}),  # as on every other side
        }


@dataclass(frozen=True)
class Timing:
    jobs: int
    seconds: float
    prompt_tokens: int
    answer_tokens: int

    @property
    def rate(self) -> float:
        return self.jobs / self.seconds


def require_same_tokens(timings: list[Timing], answers: bool = True) -> None:
    """`answers` may differ where the model ends them: each side has its grammar and rounding."""
    per_job = {(x.prompt_tokens / x.jobs, answers * x.answer_tokens / x.jobs) for x in timings}
    if len(per_job) > 1:
        raise SystemExit(f"the sides saw different numbers of tokens: {timings}")


def _with_grain(photo: Image.Image) -> Image.Image:
    """A sensor's grain is much of what a JPEG decoder works on."""
    grain = Image.frombytes("L", PHOTO_SIZE, random.Random(0).randbytes(math.prod(PHOTO_SIZE)))
    return Image.blend(photo, grain.convert("RGB"), 0.08)


def _pages(pdf: Path) -> Iterator[bytes]:
    """Each page once, in a seeded order, so that a round is not all front matter."""
    import pypdfium2

    document = pypdfium2.PdfDocument(pdf)
    for n in random.Random(0).sample(range(len(document)), len(document)):
        yield _jpeg(document[n].render(scale=PAGE_DPI / 72).to_pil().convert("RGB"))
    raise SystemExit(f"{pdf} has only {len(document)} pages, and every job needs a new one")


def distinct_jpegs(sources: list[Image.Image]) -> Iterator[bytes]:
    """The sources in turn, each time cropped anew and slightly tinted, so that no tile repeats."""
    chance = random.Random(0)
    for n in count():
        source = sources[n % len(sources)]
        left, top, right, bottom = (chance.uniform(0, 0.08) for _ in range(4))
        width, height = source.size
        box = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
        tint = Image.frombytes("RGB", (8, 8), chance.randbytes(192)).resize(source.size)
        yield _jpeg(Image.blend(source.resize(source.size, box=box), tint, 0.06))


def _jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
