"""A job's messages with their images decoded, as the engine reads them."""

import hashlib
from collections.abc import Iterator

from lensq.engine.request import ImageDetail, ImageFile, ImagePart, Message, RequestError
from lensq.media.images import pictures_of
from lensq.media.source import ImageSource
from lensq.protocol.chat import place_name
from lensq.protocol.errors import JobError
from lensq.workers.protocol import Part, Turn


class Messages:
    """Each image, and each page of a document, is decoded only when its turn comes."""

    def __init__(self, turns: list[Turn], tenant: str = "") -> None:
        self._turns, self._tenant = turns, tenant
        self._place: tuple[int, int] | None = None  # of the image that is being read
        self._page = 0

    def __iter__(self) -> Iterator[Message]:
        for number, (role, parts, reasoning) in enumerate(self._turns):
            yield Message(role, self._parts(number, parts), reasoning)

    def located(self, refusal: RequestError) -> JobError:
        """The input processor's refusal, naming the image and page at which it stopped reading."""
        message = refusal.message
        if self._page > 1:
            message = f"page {self._page}: {message}"
            if refusal.code == "context_length_exceeded":
                message += "; send fewer pages, or use a batch or `lensq run` for a row per page"
        return self._placed(JobError(refusal.code, message))

    def _parts(self, turn: int, parts: list[Part]) -> Iterator[str | ImagePart | ImageFile]:
        for index, part in enumerate(parts):
            if isinstance(part, str):
                yield part
                continue
            self._place, source, options = (turn, index), part[0], part[1:]
            if isinstance(source, bytes):
                key = hashlib.sha256(source).digest() + f"{self._tenant} {options}".encode()
                yield ImageFile(key, self._pictures(source, *options))
            else:
                yield from self._pictures(source, *options)
            self._place, self._page = None, 0

    def _pictures(
        self, source: ImageSource, detail: ImageDetail, most: int | None
    ) -> Iterator[ImagePart]:
        try:
            for picture in pictures_of(source):
                self._page += 1
                yield ImagePart(picture, detail, most)
        except JobError as error:
            raise self._placed(error) from None

    def _placed(self, error: JobError) -> JobError:
        images = sum(not isinstance(part, str) for _, parts, _ in self._turns for part in parts)
        return error.at(place_name(*self._place)) if self._place and images > 1 else error
