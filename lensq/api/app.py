"""The HTTP application."""

from fastapi import APIRouter, FastAPI

from lensq.api import job_routes, openai_routes
from lensq.api.access import Access
from lensq.api.errors import handle_errors
from lensq.api.inputs import AllJobs
from lensq.api.waiting import Waiting
from lensq.jobs.life import Jobs

health = APIRouter()


@health.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "ok"}


@health.get("/readyz")
def ready(jobs: AllJobs) -> dict[str, str]:
    """A job is accepted once the store has it, so Redis and the workers are not asked."""
    jobs.store.check()
    return {"status": "ok"}


def create_app(jobs: Jobs) -> FastAPI:
    waiting = Waiting(jobs)
    # The stock documentation pages load scripts from elsewhere.
    app = FastAPI(
        title="lensq", docs_url=None, redoc_url=None, lifespan=lambda _: waiting.listening()
    )
    app.state.jobs, app.state.waiting, app.state.access = jobs, waiting, Access(jobs.settings)
    for router in (job_routes.router, openai_routes.router, health):
        app.include_router(router)
    handle_errors(app)
    return app
