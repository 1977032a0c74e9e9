"""The one way from messages to a prompt."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from lensq.engine.chat_template import ChatTemplate, StandIns
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.models.family import Layout, View
from lensq.engine.models.registry import family_of
from lensq.engine.request import (
    ImageFile,
    ImagePart,
    ImageSpan,
    Message,
    Prompt,
    RequestError,
    Thinking,
)
from lensq.engine.vocabulary import Encoding, Vocabulary

RECENT_BYTES = 64 * 2**20  # of resized pictures, for the next question about the same file
SMALL_MODEL = 2 * 10**8  # decoder parameters; a larger model does better on multiple choice alone


class Prompter:
    """Holds no weights, so it can run in any process."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._family = family_of(checkpoint)
        self._tokenizer = checkpoint.tokenizer
        self._template = ChatTemplate(checkpoint)
        self._encoding = Encoding(Vocabulary(checkpoint, self._family.end_tokens))
        self._placeholder = self._tokenizer.convert_tokens_to_ids(self._family.placeholder)
        self._recent, self._recent_bytes = OrderedDict[bytes, Layout](), 0

    def build(
        self, messages: Iterable[Message], label_list: str = "", /, **template_kwargs: Any
    ) -> Prompt:
        """Raises `RequestError`, and stops reading once the prompt is sure to be too long.

        The template sees stand-ins for the caller's text. Every marker and control token in its
        output therefore comes from the structure of the messages.

        `label_list` is the end of the last user message, where that lists the labels.
        """
        stand_ins = StandIns()
        options = self._template.options(template_kwargs, stand_ins)
        conversation, layouts = self._read(messages, stand_ins)
        pieces = self._template.render(conversation, options).split(self._family.marker)
        if len(pieces) - 1 != len(layouts):
            raise RequestError("invalid_messages", "the model's chat template drops an image here")
        frame = pieces[0] + "".join(
            layout.text + piece for layout, piece in zip(layouts, pieces[1:], strict=True)
        )
        if stand_ins.any_missing_from(frame):
            raise RequestError("invalid_messages", "the model's chat template drops a text here")
        start, thinking = self._tokenizer.bos_token, self._template.thinking_after(frame)
        add_start = not (start and frame.startswith(start))
        text = stand_ins.restore(self._encoding.trust(frame))
        views = [(view, _digest(view)) for layout in layouts for view in layout.views]
        prompt = self._expand(self._encoding.encode(text, add_start), views, thinking)
        if not label_list or thinking or self._family.decoder.parameters >= SMALL_MODEL:
            return prompt
        before, _, after = text.rpartition(label_list)
        token_ids = self._encoding.encode(before.removesuffix("\n") + after, add_start)
        return replace(prompt, unlisted=self._expand(token_ids, views, None))

    def _read(
        self, messages: Iterable[Message], stand_ins: StandIns
    ) -> tuple[list[Any], list[Layout]]:
        conversation, layouts = [], []
        least = 0.0  # the prompt has at least this many tokens
        for message in messages:
            content = []
            for part in self._laid_out(message.parts):
                if isinstance(part, Layout):
                    layouts.append(part)
                    content.append({"type": "image"})
                    least += sum(view.length for view in part.views)
                else:
                    hidden = self._template.hide(part, message.role, stand_ins)
                    content.append({"type": "text", "text": hidden})
                    least += len(part) / self._encoding.longest_token
                if least >= (context := self._family.decoder.context):
                    raise RequestError(
                        "context_length_exceeded",
                        f"the prompt has at least {int(least)} tokens, images included, "
                        f"and the model's context is {context}",
                    )
            turn = {"role": message.role, "content": self._shape(content)}
            if message.reasoning:
                turn["reasoning_content"] = stand_ins.hide(message.reasoning, required=False)
            conversation.append(turn)
        return conversation, layouts

    def _laid_out(self, parts: Iterable[str | ImagePart | ImageFile]) -> Iterator[str | Layout]:
        for part in parts:
            if not isinstance(part, ImageFile):
                yield part if isinstance(part, str) else self._lay_out(part)
            elif part.key in self._recent:
                self._recent.move_to_end(part.key)
                yield self._recent[part.key]
            else:
                count = 0
                for layout in map(self._lay_out, part.pictures):
                    count += 1
                    yield layout
                if count == 1:
                    self._remember(part.key, layout)

    def _remember(self, key: bytes, layout: Layout) -> None:
        self._recent[key] = layout
        self._recent_bytes += _size_of(layout)
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= _size_of(self._recent.popitem(last=False)[1])

    def _lay_out(self, part: ImagePart) -> Layout:
        if part.max_pixels and not self._family.takes_max_pixels:
            message = "this model has no max_pixels, since it scales to fixed sizes; use detail"
            raise RequestError("unsupported_parameter", message)
        return self._family.lay_out(part)

    def _shape(self, content: list[dict[str, str]]) -> list[dict[str, str]] | str:
        if (joiner := self._family.joiner) is None:
            return content
        return joiner.join(part.get("text", self._family.marker) for part in content)

    def _expand(
        self, token_ids: list[int], views: list[tuple[View, bytes]], thinking: Thinking | None
    ) -> Prompt:
        """Repeat each placeholder as often as its view has rows."""
        expanded: list[int] = []
        spans: list[ImageSpan] = []
        for token_id in token_ids:
            if token_id != self._placeholder:
                expanded.append(token_id)
                continue
            view, digest = views[len(spans)]
            spans.append(ImageSpan(len(expanded), view.length, view.pixels, digest, view.columns))
            expanded += [token_id] * view.length
        return Prompt(expanded, tuple(spans), _places(len(expanded), spans), thinking)


def _digest(view: View) -> bytes:
    digest = hashlib.sha256(repr(view.pixels.shape).encode())
    digest.update(view.pixels.data)
    return digest.digest()


def _size_of(layout: Layout) -> int:
    return sum(view.pixels.nbytes for view in layout.views)


def _places(length: int, spans: list[ImageSpan]) -> npt.NDArray[np.int32] | None:
    """M-RoPE: an image's tokens share one time and spread over rows and columns. The text after it
    goes on from the further of its two edges."""
    places = None
    for span in spans:
        if span.columns:
            if places is None:
                places = np.arange(length, dtype=np.int32)[:, None].repeat(3, axis=1)
            row, column = np.divmod(np.arange(span.length), span.columns)
            places[span.start : span.end] = places[span.start] + np.c_[0 * row, row, column]
            places[span.end :] -= span.length - max(span.length // span.columns, span.columns)
    return places
