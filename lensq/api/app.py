"""The HTTP application."""

import socket

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from lensq.api.auth import Access
from lensq.api.errors import handle_errors
from lensq.api.routes import batches, files, jobs, monitoring, openai, page, thumbnails
from lensq.api.waiting import AsyncJobs
from lensq.protocol.batch import CreateBatchRequest
from lensq.protocol.chat import ChatRequest
from lensq.service.services import Services


def create_app(services: Services) -> FastAPI:
    async_jobs = AsyncJobs(services)
    # The stock documentation pages load scripts from elsewhere.
    app = FastAPI(
        title="lensq", docs_url=None, redoc_url=None, lifespan=lambda _: async_jobs.listening()
    )
    app.state.services, app.state.jobs = services, async_jobs
    app.state.access = Access(services.settings)
    for routes in (jobs, openai, batches, files, thumbnails, page, monitoring):
        app.include_router(routes.router)
    handle_errors(app)
    _describe_bodies(app)
    return app


class Server(uvicorn.Server):
    """Answers waiting callers when it stops. Their jobs live on in the store."""

    def __init__(self, services: Services, host: str = "127.0.0.1", port: int = 0) -> None:
        self._app = create_app(services)
        config = uvicorn.Config(
            self._app,
            host=host,
            port=port,
            log_level="warning",
            log_config=None,
            timeout_keep_alive=services.settings.keep_alive_seconds,
            timeout_graceful_shutdown=20,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.jobs.close()
        await super().shutdown(sockets)


def _describe_bodies(app: FastAPI) -> None:
    """`dependencies.py` reads request bodies itself, so FastAPI does not know their shape."""
    document = app.openapi()  # FastAPI keeps and serves this very object
    bodies: list[tuple[str, type[BaseModel], str]] = [
        ("/v1/jobs", ChatRequest, "application/json"),
        ("/v1/chat/completions", ChatRequest, "application/json"),
        ("/v1/batches", CreateBatchRequest, "application/json"),
        ("/v1/files", files.UploadForm, "multipart/form-data"),
    ]
    for path, kind, media in bodies:
        schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs", {})
        body = {"required": True, "content": {media: {"schema": schema}}}
        document["paths"][path]["post"]["requestBody"] = body
