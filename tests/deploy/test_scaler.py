"""The scaler with a real store and Redis, and moto's ECS."""

import secrets

import boto3
import pytest
import redis

from lensq.cli.config import CommandError, read_settings
from lensq.infra.redis.client import QueueError
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.protocol.chat import ChatRequest
from lensq.service.autoscale.scaler import Scaler
from lensq.service.jobs import JobService
from lensq.service.services import Services
from tests.support.batch_driver import jsonl, row, run_tasks, settle, submit


class Deployment:
    def __init__(self, services):
        self.services, self.ecs, self.cluster = services, boto3.client("ecs"), secrets.token_hex(4)
        self.ecs.create_cluster(clusterName=self.cluster)
        for name in services.settings.models:
            self.ecs.create_service(cluster=self.cluster, serviceName=name, desiredCount=0)
        ecs = {name: {"name": name, "max_workers": 4} for name in services.settings.models}
        scaling = {"ecs_cluster": self.cluster, "ecs_services": ecs, "idle_seconds": 0}
        services.settings = Settings(**dict(services.settings) | scaling)
        self.scaler = Scaler(services)

    def ask(self, model):
        return JobService(self.services).submit(
            LOCAL_TENANT, ChatRequest(**row(1)["body"], model=model)
        )

    def counts(self):
        """After three rounds."""
        for _ in range(3):
            self.scaler.scale()
        found = self.ecs.describe_services(cluster=self.cluster, services=["m", "n"])["services"]
        return [service["desiredCount"] for service in found]


@pytest.fixture
def deployment(s3, tmp_path, redis_url):
    settings = Settings(store=str(tmp_path), redis_url=redis_url, models=["m", "n"])
    return Deployment(Services.connect(settings))


def test_a_job_that_redis_lost_keeps_its_own_model_from_zero(deployment, redis_url):
    first, _ = deployment.ask("m"), deployment.ask("n")
    assert deployment.counts() == [1, 1]
    JobService(deployment.services).cancel(LOCAL_TENANT, first.id)
    redis.Redis.from_url(redis_url).flushall()
    assert deployment.counts() == [0, 1]


def test_a_batch_keeps_every_model_from_zero_until_it_is_planned(deployment, redis_url):
    services, asked = deployment.services, [deployment.ask("m"), deployment.ask("n")]
    assert deployment.counts() == [1, 1]
    submit(services, jsonl([row(1)]))
    for job in asked:
        JobService(services).cancel(LOCAL_TENANT, job.id)
    assert deployment.counts() == [1, 1]
    run_tasks(services)
    assert deployment.counts() == [1, 0]
    settle(services)
    assert deployment.counts() == [0, 0]


def test_a_missing_service_does_not_stop_the_others(deployment, caplog):
    deployment.services.settings.ecs_services["m"].name = "gone"
    deployment.ask("n")
    assert deployment.counts() == [0, 1]
    assert "has no service gone" in caplog.text


def test_each_service_reports_its_oldest_wait(deployment):
    deployment.ask("m")
    deployment.scaler.report()
    found = boto3.client("cloudwatch").list_metrics(Namespace=f"lensq/{deployment.cluster}")
    assert sorted((x["MetricName"], x["Dimensions"][0]["Value"]) for x in found["Metrics"]) == [
        ("OldestWaitSeconds", "m"),
        ("OldestWaitSeconds", "n"),
    ]


def test_without_redis_no_count_changes(deployment, tmp_path):
    deployment.ecs.update_service(cluster=deployment.cluster, service="m", desiredCount=3)
    settings = deployment.services.settings.model_copy(
        update={"redis_url": f"unix://{tmp_path}/none"}
    )
    with pytest.raises(QueueError):
        Scaler(Services.connect(settings)).scale()
    [found] = deployment.ecs.describe_services(cluster=deployment.cluster, services=["m"])[
        "services"
    ]
    assert found["desiredCount"] == 3


@pytest.mark.parametrize(
    ("services", "says"),
    [
        ("m=4", "must be JSON"),
        ('{"m": {"name": "m"}}', "LENSQ_ECS_SERVICES.m.max_workers"),
        ('{"m": {"name": "m", "min_workers": 2, "max_workers": 1}}', "more than max_workers"),
        ('{"x": {"name": "x", "max_workers": 1}}', "not in LENSQ_MODELS"),
    ],
)
def test_bad_settings_are_refused_by_name(services, says, monkeypatch):
    monkeypatch.setenv("LENSQ_ECS_SERVICES", services)
    monkeypatch.setenv("LENSQ_MODELS", '["m"]')
    with pytest.raises(CommandError, match=says):
        read_settings()
