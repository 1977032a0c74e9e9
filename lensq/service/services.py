"""What jobs, batches and tasks are built on: the settings, the store and Redis."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lensq.data.fetch import ImageFetcher
from lensq.data.grants import is_s3
from lensq.infra.redis.fleet import Fleet
from lensq.infra.redis.task_queue import TaskQueue
from lensq.infra.redis.work_queue import WorkQueue
from lensq.infra.settings import Settings
from lensq.infra.store.base import Store
from lensq.infra.store.folder import FolderStore
from lensq.infra.store.s3 import S3Store
from lensq.service.files import Files
from lensq.service.models import served_model
from lensq.service.webhooks import Webhooks


@dataclass
class Services:
    """One process's connections, and the helpers that every service shares."""

    settings: Settings
    store: Store
    queue: WorkQueue
    task_queue: TaskQueue
    fleet: Fleet

    def __post_init__(self) -> None:
        self.files = Files(self.store)
        self.webhooks = Webhooks(self.settings, self.store, self.task_queue, self.fleet)
        self.open_jobs: dict[str, int] = {}  # by tenant, as of its last submit

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        assert settings.store
        assert settings.redis_url
        store = (
            S3Store(settings.store) if is_s3(settings.store) else FolderStore(Path(settings.store))
        )
        redis = settings.redis_url, settings.claim_seconds
        return cls(settings, store, WorkQueue(*redis), TaskQueue(*redis), Fleet(settings.redis_url))

    def fetcher(self, tenant: str) -> ImageFetcher:
        return ImageFetcher(self.settings, tenant, self.files)

    def served(self, model: str | None) -> str:
        return served_model(self.settings, model)
