"""The one way from a file to what a person would see: a picture, or one for each page."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from PIL import Image

from lensq.media.document import MAX_PAGES, Document, ImageBytes, opened, too_many_pages
from lensq.media.formats import plain
from lensq.media.sniff import HEAD_BYTES, container_of
from lensq.media.source import DocumentPage, ImageSource
from lensq.protocol.errors import JobError


def pictures_of(source: ImageSource, side: int | None = None) -> Iterator[Image.Image]:
    """All of a file's pages, or the one that a `DocumentPage` names, decoded one by one.

    An animation means its first frame. With a `side`, a JPEG may come smaller, which is quicker,
    but no smaller than that. Raises `JobError`.
    """
    file = source.document if isinstance(source, DocumentPage) else source
    if (kind := _container(file)) is None:
        data = file if isinstance(file, bytes) else file.read_bytes()
        with _blaming("image"):
            yield plain.read(data, side)
        return
    with _pages(file, kind) as pages:
        for number in (
            [source.number] if isinstance(source, DocumentPage) else range(1, pages.count + 1)
        ):
            yield _page(pages, number, kind)


def count_pages(document: ImageBytes) -> int | None:
    """None for a plain picture; a PDF always has a number. Raises `JobError`."""
    if (kind := _container(document)) is None:
        return None
    with _pages(document, kind) as pages:
        return pages.count if _is_document(pages, kind) else None


def _container(file: ImageBytes) -> str | None:
    with opened(file) as stream:
        return container_of(stream.read(HEAD_BYTES))


@contextmanager
def _pages(file: ImageBytes, kind: str) -> Iterator[Document]:
    reader = import_module(f"lensq.media.formats.{kind.lower()}")  # slow, so only when needed
    with _blaming(kind), reader.pages(file) as pages:
        if not pages.count:
            raise JobError("invalid_image", f"the {kind} has no pages")
        if pages.count > MAX_PAGES:
            raise too_many_pages()
        yield pages


def _page(pages: Document, number: int, kind: str) -> Image.Image:
    try:
        with _blaming(kind):
            return pages.read(number - 1)
    except JobError as error:
        if not _is_document(pages, kind):
            raise
        raise JobError(error.code, f"page {number}: {error}") from error


def _is_document(pages: Document, kind: str) -> bool:
    return pages.count > 1 or kind == "PDF"


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:  # damaged files make decoders raise all kinds
        raise JobError("invalid_image", f"the {what} is damaged: {str(error).strip()}") from error
