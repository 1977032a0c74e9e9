"""Images and conversations for tests, and what transformers makes of them."""

import base64
import io
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from PIL import Image

from lensq.engine.request import ImagePart, Message
from tests.support.oracles import oracle

TOKENS = 6
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Picture:
    """Blotches of colour with fine grain, so that every resize and every tile matters."""

    width: int
    height: int
    seed: int = 0
    detail: str = "auto"
    max_pixels: int | None = None

    def image(self):
        random = np.random.default_rng([self.width, self.height, self.seed])
        blotches = Image.fromarray(random.integers(0, 224, (4, 5, 3), np.uint8))
        pixels = np.asarray(blotches.resize((self.width, self.height), Image.Resampling.BICUBIC))
        grain = random.integers(0, 32, pixels.shape, np.uint8)
        return Image.fromarray(np.minimum(pixels, 223) + grain)

    def part(self):
        return ImagePart(self.image(), self.detail, self.max_pixels)

    def png(self):
        return encoded(self.image(), "PNG")


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def ask(*parts):
    """A conversation is a tuple of turns; a turn is its role, then texts and pictures."""
    return (("user", *parts),)


def for_engine(conversation):
    return [
        Message(role, [x if isinstance(x, str) else x.part() for x in parts])
        for role, *parts in conversation
    ]


def for_api(conversation):
    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        url = data_url(part.png()) if isinstance(part, Picture) else part["url"]
        return {
            "type": "image_url",
            "image_url": {"url": url, "detail": getattr(part, "detail", "auto")},
        }

    return [{"role": role, "content": list(map(content, parts))} for role, *parts in conversation]


@dataclass(frozen=True)
class Seen:
    """An answer, from whichever interface."""

    prompt_token_ids: list
    token_ids: list
    logprobs: list  # for each step, the best few, best first
    cached_tokens: int = 0


@cache
def reference(model, conversation, tokens=TOKENS):
    messages = for_engine(conversation)
    best = oracle(model).logprobs(messages, tokens).topk(5)
    return Seen(oracle(model).prompt(messages), best.indices[:, 0].tolist(), best.values.tolist())


def assert_same(seen, expected):
    assert seen.prompt_token_ids == expected.prompt_token_ids
    assert seen.token_ids == expected.token_ids
    assert np.array(seen.logprobs) == pytest.approx(np.array(expected.logprobs), abs=TOLERANCE)


def distance(first, second):
    return np.abs(np.array(first.logprobs) - np.array(second.logprobs)).max()


def expected_text(model, picture, prompt):
    token_ids = reference(model, ask(picture, prompt)).token_ids
    return oracle(model).processor.decode(token_ids)
