"""What jobs, batches and tasks are built on: the settings, the store and Redis."""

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


class Services:
    """One process's connections, and the helpers that every service shares."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        queue: WorkQueue,
        task_queue: TaskQueue,
        fleet: Fleet,
    ) -> None:
        self.settings, self.store, self.queue = settings, store, queue
        self.task_queue, self.fleet = task_queue, fleet
        self.files, self.webhooks = Files(store), Webhooks(settings, store, task_queue, fleet)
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
