"""The ECS services that run workers, and the CloudWatch metric that their alarms read."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError


class ClusterError(RuntimeError):
    """AWS did not answer, or refused."""


class Cluster:
    """Methods raise `ClusterError`."""

    def __init__(self, name: str) -> None:
        self._name, self._client = name, cache(_connect)

    def count(self, service: str) -> int:
        """How many workers ECS has been asked for, whether or not they run yet."""
        found = self._call("ecs", "describe_services", cluster=self._name, services=[service])
        if not found["services"]:
            raise ClusterError(f"the cluster {self._name} has no service {service}")
        return int(found["services"][0]["desiredCount"])

    def set_count(self, service: str, count: int) -> None:
        self._call("ecs", "update_service", cluster=self._name, service=service, desiredCount=count)

    def report_waits(self, seconds: Mapping[str, float]) -> None:
        """By service."""
        data = [
            {
                "MetricName": "OldestWaitSeconds",
                "Dimensions": [{"Name": "Service", "Value": service}],
                "Value": wait,
                "Unit": "Seconds",
            }
            for service, wait in seconds.items()
        ]
        self._call(
            "cloudwatch", "put_metric_data", Namespace=f"lensq/{self._name}", MetricData=data
        )

    def _call(self, api: str, action: str, **arguments: object) -> Any:
        try:
            return getattr(self._client(api), action)(**arguments)
        except (BotoCoreError, ClientError) as error:
            raise ClusterError(f"{api}: {error}") from error


def _connect(api: Any) -> Any:
    config = Config(connect_timeout=5, read_timeout=10, retries={"mode": "standard"})
    return boto3.Session().client(api, config=config)
