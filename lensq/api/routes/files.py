"""`/v1/files`."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from lensq.api.dependencies import AppServices, Caller, body_within
from lensq.api.listing import Deleted, ListPage
from lensq.protocol.batch import KeepSeconds
from lensq.protocol.errors import JobError, describe
from lensq.protocol.file import FILE_ID, MAX_FILE_BYTES, FileObject
from lensq.service.batches.service import BatchService

router = APIRouter(prefix="/v1/files")

DOWNLOAD_HEADERS = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}


class UploadForm(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: bytes  # stands for the file in the OpenAPI document
    purpose: Literal["batch", "vision", "user_data", "assistants"]
    anchor: Literal["created_at"] = Field(default="created_at", alias="expires_after[anchor]")
    seconds: KeepSeconds | None = Field(default=None, alias="expires_after[seconds]")


@router.post("")
async def upload(request: Request, services: AppServices, tenant: Caller) -> FileObject:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise JobError("invalid_request", "send the file as multipart/form-data")
    body = body_within(request, MAX_FILE_BYTES)
    try:
        form = await MultiPartParser(request.headers, body, max_files=1, max_fields=8).parse()
    except MultiPartException as error:
        raise JobError("invalid_request", error.message) from error
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise JobError("invalid_request", "the form needs a file, with a file name", "file")
        asked = UploadForm.model_validate({**form, "file": b""})
        name, keep = (file.filename or "")[-255:], services.settings.bulk_retention_seconds
        return await run_in_threadpool(
            services.files.upload, tenant, file.file, name, asked.purpose, asked.seconds or keep
        )
    except ValidationError as error:
        raise describe(error.errors(include_input=False)[0]) from error
    finally:
        await form.close()


@router.get("")
def list_files(
    services: AppServices,
    tenant: Caller,
    after: Annotated[str | None, Query(pattern=f"^{FILE_ID.pattern}$")] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> ListPage[FileObject]:
    files = services.files.list(tenant, after or "", oldest_first=order == "asc")
    return ListPage[FileObject].of(
        (file for file in files if purpose in (None, file.purpose)), limit
    )


@router.get("/{file_id}")
def get(services: AppServices, tenant: Caller, file_id: str) -> FileObject:
    return services.files.get(tenant, file_id)[0]


@router.get("/{file_id}/content", response_class=StreamingResponse)
def content(services: AppServices, tenant: Caller, file_id: str) -> StreamingResponse:
    file, parts = services.files.get(tenant, file_id)
    return StreamingResponse(
        services.files.parts(tenant, file_id, range(parts)),
        headers=DOWNLOAD_HEADERS | {"Content-Length": str(file.bytes)},
        media_type="application/octet-stream",
    )


@router.delete("/{file_id}")
def delete(services: AppServices, tenant: Caller, file_id: str) -> Deleted:
    services.files.get(tenant, file_id)
    BatchService(services).delete_file(tenant, file_id)
    return Deleted(id=file_id, object="file")
