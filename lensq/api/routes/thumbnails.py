"""Routes that show a row's question and thumbnails of its images, so people can judge answers."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel

from lensq.api.dependencies import MAX_BODY_BYTES, AppServices, Caller, body_within
from lensq.infra.store.base import BusyError
from lensq.media.thumbnails import thumbnail_of
from lensq.protocol.chat import TextPart
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.service.batches.service import BatchService

router = APIRouter(prefix="/v1")

# Their own threads, so that slow downloads neither hold up other routes nor fill the memory.
_threads = ThreadPoolExecutor(6, "thumbnail")
_bodies = threading.Semaphore(8)  # the most uploads held in memory

ROW = "/batches/{batch_id}/rows/{chunk}/{line}"
RowNumber = Annotated[int, Path(ge=0, lt=2**53, description="From the row's result.")]
PageQuery = Annotated[int, Query(ge=1, le=2**31)]
Side = Annotated[int, Query(ge=16, le=2048, description="The most pixels each way.")]
SIDE = 384
HEADERS = {
    "Cache-Control": "private, max-age=3600",
    "Vary": "Authorization",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
GIVES_JPEG: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"image/jpeg": {}}}},
}


class RowAsked(BaseModel):
    custom_id: str | None
    text: str  # of all its messages
    images: int


@router.get(ROW)
def row_asked(
    services: AppServices, tenant: Caller, batch_id: str, chunk: RowNumber, line: RowNumber
) -> RowAsked:
    row, recipe = BatchService(services).row(tenant, batch_id, chunk, line)
    if row.problem:
        return RowAsked(custom_id=row.custom_id, text="", images=0)
    request = row.request(recipe)
    texts = [x.text for turn in request.messages for x in turn.content if isinstance(x, TextPart)]
    return RowAsked(custom_id=row.custom_id, text="\n\n".join(texts), images=len(request.images()))


@router.get(f"{ROW}/thumbnail", **GIVES_JPEG)
async def of_row(
    services: AppServices,
    tenant: Caller,
    batch_id: str,
    chunk: RowNumber,
    line: RowNumber,
    image: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    page: PageQuery = 1,
    side: Side = SIDE,
) -> Response:
    """It reads one chunk and one image, within what the tenant is granted now."""

    def fetch() -> bytes:
        row, recipe = BatchService(services).row(tenant, batch_id, chunk, line)
        images = [] if row.problem else row.request(recipe).images()
        if image >= len(images):
            raise JobError("invalid_request", f"the row has {len(images)} images", "image")
        return services.fetcher(tenant).fetch(Recipe().request(images[image].url), row.version)[0]

    return await _drawn(fetch, page, side)


@router.post("/thumbnails", **GIVES_JPEG)
async def of_body(request: Request, _: Caller, page: PageQuery = 1, side: Side = SIDE) -> Response:
    """The body is an image or a document, which is not stored."""
    if not _bodies.acquire(blocking=False):
        raise BusyError("other thumbnails are being drawn")
    try:
        data = b"".join([piece async for piece in body_within(request, MAX_BODY_BYTES)])
        return await _drawn(lambda: data, page, side)
    finally:
        _bodies.release()


async def _drawn(fetch: Callable[[], bytes], page: int, side: int) -> Response:
    drawing = _threads.submit(lambda: thumbnail_of(fetch(), page, side))
    return Response(await asyncio.wrap_future(drawing), headers=HEADERS, media_type="image/jpeg")
