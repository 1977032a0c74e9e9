"""The one way from messages to a prompt."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.chat_template import ChatTemplate, StandIns
from lensq.engine.inputs.images.base import Crop, ProcessedImage
from lensq.engine.inputs.vocabulary import Encoding, Vocabulary
from lensq.engine.registry import image_processor_of
from lensq.engine.request import (
    FormatHint,
    ImageFile,
    ImagePart,
    ImageSpan,
    Message,
    Prompt,
    RequestError,
    Thinking,
)

RECENT_BYTES = 64 * 2**20  # of resized pictures, for the next question about the same file
SMALL_WIDTH = 768  # of the decoder; a wider model does better with the usual hints
NO_HINT = FormatHint()


class InputProcessor:
    """Holds no weights, so it can run in any process."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._images = image_processor_of(checkpoint)
        self._context: int = self._images.text_config.max_position_embeddings
        self._is_small = self._images.text_config.hidden_size < SMALL_WIDTH
        self._tokenizer = checkpoint.tokenizer
        self._template = ChatTemplate(checkpoint)
        self._encoding = Encoding(Vocabulary(checkpoint, self._images.end_tokens))
        self._placeholder = self._tokenizer.convert_tokens_to_ids(self._images.placeholder)
        self._recent, self._recent_bytes = OrderedDict[bytes, ProcessedImage](), 0

    def build(
        self, messages: Iterable[Message], hint: FormatHint = NO_HINT, /, **template_kwargs: Any
    ) -> Prompt:
        """Raises `RequestError`, and stops reading once the prompt is sure to be too long.

        The template sees stand-ins for the caller's text. Every marker and control token in its
        output therefore comes from the structure of the messages.
        """
        stand_ins = StandIns()
        options = self._template.options(template_kwargs, stand_ins)
        conversation, images = self._read(messages, stand_ins)
        pieces = self._template.render(conversation, options).split(self._images.marker)
        if len(pieces) - 1 != len(images):
            raise RequestError("invalid_messages", "the model's chat template drops an image here")
        frame = pieces[0] + "".join(
            processed.text + piece for processed, piece in zip(images, pieces[1:], strict=True)
        )
        if stand_ins.any_missing_from(frame):
            raise RequestError("invalid_messages", "the model's chat template drops a text here")
        start, thinking = self._tokenizer.bos_token, self._template.thinking_after(frame)
        if thinking == "begun" and template_kwargs.get("enable_thinking") is False:
            message = "this model always reasons; its chat template has no enable_thinking"
            raise RequestError("unsupported_parameter", message)
        add_start = not (start and frame.startswith(start))
        text = stand_ins.restore(self._encoding.trust(frame))
        crops = [(crop, _digest(crop)) for processed in images for crop in processed.crops]

        def prompt_of(text: str, letters: str) -> Prompt:
            return self._expand(self._encoding.encode(text, add_start), crops, thinking, letters)

        if thinking or not (self._is_small and hint.small):
            return prompt_of(text, hint.letters)
        head, _, tail = text.rpartition(hint.text)
        if question := hint.question:
            head = head.removesuffix(f"{question}\n")
        prompt, *voters = (
            prompt_of(head + (before + question + after if question else after.lstrip()) + tail, x)
            for before, after, x in hint.small
        )
        return replace(prompt, voters=tuple(voters))

    def _read(
        self, messages: Iterable[Message], stand_ins: StandIns
    ) -> tuple[list[Any], list[ProcessedImage]]:
        conversation, images = [], []
        least = 0.0  # the prompt has at least this many tokens
        for message in messages:
            content = []
            for part in self._preprocessed(message.parts):
                if isinstance(part, ProcessedImage):
                    images.append(part)
                    content.append({"type": "image"})
                    least += sum(crop.length for crop in part.crops)
                else:
                    hidden = self._template.hide(part, message.role, stand_ins)
                    content.append({"type": "text", "text": hidden})
                    least += len(part) / self._encoding.longest_token
                if least >= self._context:
                    raise RequestError(
                        "context_length_exceeded",
                        f"the prompt has at least {int(least)} tokens, images included, "
                        f"and the model's context is {self._context}",
                    )
            turn = {"role": message.role, "content": self._shape(content)}
            if message.reasoning:
                turn["reasoning_content"] = stand_ins.hide(message.reasoning, required=False)
            conversation.append(turn)
        return conversation, images

    def _preprocessed(
        self, parts: Iterable[str | ImagePart | ImageFile]
    ) -> Iterator[str | ProcessedImage]:
        for part in parts:
            if not isinstance(part, ImageFile):
                yield part if isinstance(part, str) else self._preprocess(part)
            elif part.key in self._recent:
                self._recent.move_to_end(part.key)
                yield self._recent[part.key]
            else:
                count = 0
                for processed in map(self._preprocess, part.pictures):
                    count += 1
                    yield processed
                if count == 1:
                    self._remember(part.key, processed)

    def _remember(self, key: bytes, processed: ProcessedImage) -> None:
        self._recent[key] = processed
        self._recent_bytes += _size_of(processed)
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= _size_of(self._recent.popitem(last=False)[1])

    def _preprocess(self, part: ImagePart) -> ProcessedImage:
        if part.max_pixels and not self._images.takes_max_pixels:
            message = "this model has no max_pixels, since it scales to fixed sizes; use detail"
            raise RequestError("unsupported_parameter", message)
        return self._images.preprocess(part)

    def _shape(self, content: list[dict[str, str]]) -> list[dict[str, str]] | str:
        if (joiner := self._images.joiner) is None:
            return content
        return joiner.join(part.get("text", self._images.marker) for part in content)

    def _expand(
        self,
        token_ids: list[int],
        crops: list[tuple[Crop, bytes]],
        thinking: Thinking | None,
        letters: str,
    ) -> Prompt:
        """Repeat each placeholder as often as its crop has rows."""
        expanded: list[int] = []
        spans: list[ImageSpan] = []
        for token_id in token_ids:
            if token_id != self._placeholder:
                expanded.append(token_id)
                continue
            crop, digest = crops[len(spans)]
            spans.append(ImageSpan(len(expanded), crop.length, crop.pixels, digest, crop.columns))
            expanded += [token_id] * crop.length
        return Prompt(
            expanded, tuple(spans), _positions_of(len(expanded), spans), thinking, letters
        )


def _digest(crop: Crop) -> bytes:
    digest = hashlib.sha256(repr(crop.pixels.shape).encode())
    digest.update(crop.pixels.data)
    return digest.digest()


def _size_of(processed: ProcessedImage) -> int:
    return sum(crop.pixels.nbytes for crop in processed.crops)


def _positions_of(length: int, spans: list[ImageSpan]) -> npt.NDArray[np.int32] | None:
    """M-RoPE: an image's tokens share one time and spread over rows and columns. The text after it
    goes on from the further of its two edges."""
    positions = None
    for span in spans:
        if span.columns:
            if positions is None:
                positions = np.arange(length, dtype=np.int32)[:, None].repeat(3, axis=1)
            row, column = np.divmod(np.arange(span.length), span.columns)
            positions[span.start : span.end] = positions[span.start] + np.c_[0 * row, row, column]
            positions[span.end :] -= span.length - max(span.length // span.columns, span.columns)
    return positions
