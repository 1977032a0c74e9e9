"""A prompt as one block of bytes, which a preprocessor packs and only the engine process unpacks.

The block holds the arrays, then a JSON index, then the index's length. A large block is shared
memory, so the supervisor passes on a descriptor and the engine reads the pixels in place.
"""

import math
from collections.abc import Buffer
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt
from pydantic_core import to_json

from lensq.engine.request import ImageSpan, Prompt, RequestError, Thinking
from lensq.infra.ipc import SharedMemory
from lensq.infra.retry import retry
from lensq.infra.sandbox import Payload

INLINE_BYTES = 2**14  # copying so few is quicker than the system calls for shared memory
MAX_INDEX_BYTES = 2**30
SHORTAGE_PAUSES = (0.1, 0.5, 2)  # memory and descriptors come free as other rows end
_ALIGNMENT, _LENGTH_BYTES = 64, 8


class _Span(BaseModel):
    model_config = ConfigDict(val_json_bytes="hex")

    start: NonNegativeInt
    length: PositiveInt
    pixels: NonNegativeInt  # an offset into the block
    shape: tuple[PositiveInt, PositiveInt, Annotated[int, Field(ge=3, le=3)]]
    digest: bytes
    columns: PositiveInt | None


class _Index(BaseModel):
    token_ids: Annotated[list[NonNegativeInt], Field(min_length=1)]
    spans: list[_Span]
    positions: NonNegativeInt | None  # an offset into the block
    thinking: Thinking | None
    letters: Annotated[str, Field(pattern="^[A-Z]{0,26}$")]
    voters: list[_Index]


class _Packer:
    """Writes an array once, however many spans of the prompt and of its voters use it."""

    def __init__(self) -> None:
        self.pieces, self.size, self._offsets = list[Buffer](), 0, dict[int, int]()

    def index_of(self, prompt: Prompt) -> dict[str, Any]:
        """The fields of an `_Index`. A plain dict is quicker, and the engine validates it."""
        return {
            "token_ids": prompt.token_ids,
            "spans": [
                vars(span) | {"pixels": self._add(span.pixels), "shape": span.pixels.shape}
                for span in prompt.spans
            ],
            "positions": None if prompt.positions is None else self._add(prompt.positions),
            "thinking": prompt.thinking,
            "letters": prompt.letters,
            "voters": [*map(self.index_of, prompt.voters)],
        }

    def _add(self, array: NDArray[Any]) -> int:
        if id(array) not in self._offsets:
            self._offsets[id(array)], padding = self.size, -array.nbytes % _ALIGNMENT
            self.pieces += [np.ascontiguousarray(array).data, bytes(padding)]
            self.size += array.nbytes + padding
        return self._offsets[id(array)]


def pack_prompt(prompt: Prompt) -> Payload:
    packer = _Packer()
    index = to_json(packer.index_of(prompt), bytes_mode="hex")
    pieces = [*packer.pieces, index, len(index).to_bytes(_LENGTH_BYTES)]
    if packer.size + len(index) <= INLINE_BYTES:
        return b"".join(pieces)
    return retry(lambda: SharedMemory.of(pieces), OSError, SHORTAGE_PAUSES)


def unpack_prompt(packed: Payload, vocabulary_size: int) -> Prompt:
    """The block comes from a sandbox, so it is checked first. Raises `RequestError`."""
    try:
        if isinstance(packed, bytes):
            block = memoryview(bytearray(packed))
        else:
            block = memoryview(retry(packed.map, OSError, SHORTAGE_PAUSES))
        if not 0 < (length := int.from_bytes(block[-_LENGTH_BYTES:])) <= MAX_INDEX_BYTES:
            raise ValueError("the index is empty or too long")
        index = _Index.model_validate_json(bytes(block[:-_LENGTH_BYTES][-length:]))
        return _prompt_of(index, block, vocabulary_size)
    except (ValueError, OverflowError, OSError, MemoryError) as error:
        message = f"the preprocessor's prompt could not be read: {type(error).__name__}"
        raise RequestError("engine_error", message) from None


def _prompt_of(index: _Index, block: memoryview, vocabulary_size: int) -> Prompt:
    tokens, spans, positions = len(index.token_ids), list[ImageSpan](), None
    if max(index.token_ids) >= vocabulary_size:
        raise ValueError("a token is not in the vocabulary")
    for span in index.spans:
        if not (spans[-1].end if spans else 0) <= span.start <= tokens - span.length:
            raise ValueError("a span overlaps the last one or ends after the prompt")
        pixels = np.frombuffer(block, np.uint8, math.prod(span.shape), span.pixels)
        spans.append(
            ImageSpan(
                span.start, span.length, pixels.reshape(span.shape), span.digest, span.columns
            )
        )
    if index.positions is not None:
        positions = np.frombuffer(block, np.int32, 3 * tokens, index.positions).reshape(-1, 3)
        if positions.min() < 0 or positions.max() >= tokens:
            raise ValueError("a position is outside the prompt")
    voters = tuple(_prompt_of(voter, block, vocabulary_size) for voter in index.voters)
    return Prompt(index.token_ids, tuple(spans), positions, index.thinking, index.letters, voters)
