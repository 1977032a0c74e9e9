"""Set each model's count of workers in ECS, and tell CloudWatch how long work has waited."""

import logging
import time

from lensq.infra.store.base import StoreError
from lensq.service.autoscale.backlog import Backlog, backlog
from lensq.service.autoscale.ecs import Cluster, ClusterError
from lensq.service.autoscale.policy import Policy
from lensq.service.batches.records import BatchRecords, Ledger
from lensq.service.jobs import JobHeader, JobRecords
from lensq.service.records import skipping_unreadable
from lensq.service.recovery import pages_of
from lensq.service.services import Services

log = logging.getLogger(__name__)

LOOK_SECONDS, REPORT_SECONDS = 10, 60


class Scaler:
    """Any number may run at once. Without an answer from Redis, every count stays as it is."""

    def __init__(self, services: Services) -> None:
        settings = services.settings
        self._services, self._ecs = services, settings.ecs_services
        self._cluster = Cluster(settings.ecs_cluster)
        delays = settings.drain_seconds, settings.idle_seconds
        self._policies = {
            model: Policy(service.min_workers, service.max_workers, *delays)
            for model, service in self._ecs.items()
        }

    def scale(self) -> None:
        found = backlog(self._services)
        for model in self._ecs:
            try:
                self._scale(model, found[model])
            except (ClusterError, StoreError) as error:  # the other models still need workers
                log.warning("scaling %s will be tried again: %s", model, error)

    def report(self) -> None:
        found = backlog(self._services)
        self._cluster.report_waits(
            {
                service.name: max(found[model].oldest_seconds, found[model].stalled_seconds)
                for model, service in self._ecs.items()
            }
        )

    def _scale(self, model: str, found: Backlog) -> None:
        service = self._ecs[model].name
        current = self._cluster.count(service)
        count = self._policies[model].choose(time.monotonic(), found, current)
        if current and not count and self._may_have_work(model):
            count = 1
        if count != current:
            self._cluster.set_count(service, count)
            log.info(
                "%s goes from %d to %d workers, for %d rows", model, current, count, found.rows
            )

    def _may_have_work(self, model: str) -> bool:
        """Redis can lack open work, so the store is asked; and then Redis, for what just came."""
        store, jobs = self._services.store, JobRecords(self._services.store)
        for full_id, _ in BatchRecords(store).open_ids():
            with skipping_unreadable(full_id):
                entry = Ledger(store, full_id).entry(0)
                if entry is None or entry.plan.model == model:  # only a plan names the model
                    return True
        for page in pages_of(jobs.open_ids()):
            for full_id in self._services.queue.unknown([*page]):
                with skipping_unreadable(full_id):
                    if isinstance(job := jobs.state(full_id), JobHeader) and job.model == model:
                        return True
        return backlog(self._services)[model].rows > 0
