"""Set each model's count of workers in ECS, and tell CloudWatch how long work has waited."""

import logging
import time
from functools import cache
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from lensq.infra.store.base import StoreError
from lensq.service.autoscale.backlog import Backlog, backlog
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
        self._cluster = settings.ecs_cluster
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
            except (BotoCoreError, ClientError, StoreError) as error:  # the others need workers too
                log.warning("scaling %s will be tried again: %s", model, error)

    def report(self) -> None:
        found = backlog(self._services)
        waits = [
            {
                "MetricName": "OldestWaitSeconds",
                "Dimensions": [{"Name": "Service", "Value": service.name}],
                "Value": max(found[model].oldest_seconds, found[model].stalled_seconds),
                "Unit": "Seconds",
            }
            for model, service in self._ecs.items()
        ]
        _client("cloudwatch").put_metric_data(Namespace=f"lensq/{self._cluster}", MetricData=waits)

    def _scale(self, model: str, found: Backlog) -> None:
        ecs, cluster, service = _client("ecs"), self._cluster, self._ecs[model].name
        if not (known := ecs.describe_services(cluster=cluster, services=[service])["services"]):
            log.warning("the cluster %s has no service %s", cluster, service)
            return
        current = known[0]["desiredCount"]  # whether or not those workers run yet
        count = self._policies[model].choose(time.monotonic(), found, current)
        if current and not count and self._may_have_work(model):
            count = 1
        if count != current:
            ecs.update_service(cluster=cluster, service=service, desiredCount=count)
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


@cache
def _client(api: Any) -> Any:
    config = Config(connect_timeout=5, read_timeout=10, retries={"mode": "standard"})
    return boto3.Session().client(api, config=config)
