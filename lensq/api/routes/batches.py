"""`/v1/batches`."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from lensq.api.dependencies import AppServices, BatchRequestBody, Caller, ThisCall
from lensq.api.listing import Deleted, ListPage
from lensq.api.routes.files import DOWNLOAD_HEADERS
from lensq.protocol.batch import NEXT_HEADER, BatchObject, OutputKind
from lensq.service.batches.records import BATCH_ID
from lensq.service.batches.service import BatchService

router = APIRouter(prefix="/v1/batches")


@router.post("")
def submit(
    services: AppServices, tenant: Caller, call: ThisCall, body: BatchRequestBody
) -> BatchObject:
    return BatchService(services).submit(tenant, body, call)


@router.get("")
def list_batches(
    services: AppServices,
    tenant: Caller,
    after: Annotated[str | None, Query(pattern=f"^{BATCH_ID.pattern}$")] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> ListPage[BatchObject]:
    return ListPage[BatchObject].of(BatchService(services).list(tenant, after or ""), limit)


@router.get("/{batch_id}")
def get(services: AppServices, tenant: Caller, batch_id: str) -> BatchObject:
    return BatchService(services).get(tenant, batch_id)


@router.get("/{batch_id}/{output_kind}", response_class=StreamingResponse)
def finished_rows(
    services: AppServices,
    tenant: Caller,
    batch_id: str,
    output_kind: OutputKind,
    after: Annotated[int, Query(ge=0, lt=2**53)] = 0,
    parts: Annotated[int | None, Query(ge=1, lt=2**53)] = None,
) -> StreamingResponse:
    """The output file or the error file so far. Send `Lensq-Next` as `after` for what is new."""
    lines, cursor = BatchService(services).rows(tenant, batch_id, output_kind, after, parts)
    headers = DOWNLOAD_HEADERS | {NEXT_HEADER: str(cursor)}
    return StreamingResponse(lines, headers=headers, media_type="application/jsonl")


@router.post("/{batch_id}/cancel")
def cancel(services: AppServices, tenant: Caller, batch_id: str) -> BatchObject:
    return BatchService(services).cancel(tenant, batch_id)


@router.post("/{batch_id}/retry")
def retry_failed_rows(
    services: AppServices, tenant: Caller, call: ThisCall, batch_id: str
) -> BatchObject:
    return BatchService(services).retry(tenant, batch_id, call)


@router.post("/{batch_id}/webhook")
def send_webhook_again(services: AppServices, tenant: Caller, batch_id: str) -> BatchObject:
    return BatchService(services).notify_again(tenant, batch_id)


@router.delete("/{batch_id}")
def delete(services: AppServices, tenant: Caller, batch_id: str) -> Deleted:
    BatchService(services).delete(tenant, batch_id)
    return Deleted(id=batch_id, object="batch")
