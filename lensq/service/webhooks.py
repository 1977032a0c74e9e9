"""Tell a caller that a job or a batch has ended, at least once.

`webhooks/log/<full id>` is a `Delivery`. `webhooks/due/<full id>` exists while a try is to come.
"""

import hashlib
import json
import logging
import random
import re
import time
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel
from standardwebhooks import Webhook as Signer

from lensq.infra.http import Outbound, OutboundError
from lensq.infra.redis.client import redis_may_fail
from lensq.infra.redis.fleet import SERVICE, Fleet
from lensq.infra.redis.task_queue import Task, TaskQueue
from lensq.infra.settings import HOUR, Settings
from lensq.infra.store.base import Store
from lensq.protocol.errors import JobError
from lensq.protocol.job import Webhook, WebhookAttempt
from lensq.service.records import read_record

log = logging.getLogger(__name__)

LOG, DUE = "webhooks/log", "webhooks/due"
SUBJECT_ID = re.compile(r"(job|batch)_[0-9a-f]{32}")
PAUSES = (5, 60, 300, 1800, *(hours * HOUR for hours in (2, 5, 10, 14, 20, 24)))
SEND_SECONDS = 15
MOST_ATTEMPTS_LOGGED = 50
OVERLOADED = (429, 502, 503, 504)
GONE = 410  # the receiver's way to ask for no more tries


class Delivery(BaseModel):
    format: Literal[1] = 1
    url: str
    event: str  # such as batch.completed
    created_at: int
    next_at: float | None
    failures: int = 0  # since it was last asked for
    attempts: list[WebhookAttempt] = []


class Webhooks:
    def __init__(
        self, settings: Settings, store: Store, task_queue: TaskQueue, fleet: Fleet
    ) -> None:
        self._settings, self._store = settings, store
        self._task_queue, self._fleet = task_queue, fleet
        self._outbound = Outbound(settings.trusted_hosts)

    def check(self, tenant: str, url: str | None) -> None:
        if url is None:
            return
        try:
            self._secret(tenant)
            self._outbound.check(url)
        except OutboundError as error:
            raise JobError("invalid_webhook_url", str(error)).at("webhook_url") from error

    def start(self, full_id: str, url: str, event: str) -> None:
        now = time.time()
        delivery = Delivery(url=url, event=event, created_at=int(now), next_at=now)
        self._store.create(f"{LOG}/{full_id}", delivery.model_dump_json().encode())
        self._mark_due(full_id, delivery)

    def send_again(self, full_id: str) -> None:
        if (delivery := self._read(full_id)) is None:
            raise JobError("webhook_not_sent", "it has no webhook_url, or has not ended yet")
        delivery.next_at, delivery.failures = time.time(), 0
        self._write(full_id, delivery)
        self._mark_due(full_id, delivery)

    def view(self, full_id: str, url: str | None, ended: bool) -> Webhook | None:
        if url is None:
            return None
        if not (delivery := ended and self._read(full_id)):
            return Webhook(url=url, status="pending")
        view = Webhook(url=url, status="pending", attempts=delivery.attempts)
        if delivery.next_at:
            view.next_attempt_at = int(delivery.next_at)
        else:
            view.status = "failed" if delivery.failures else "delivered"
        return view

    def forget(self, full_id: str) -> None:
        self._store.delete(f"{LOG}/{full_id}")

    def is_due(self, full_id: str) -> bool:
        return self._store.get(f"{DUE}/{full_id}") is not None

    def deliver(self, full_id: str) -> bool:
        """Make the next try, if its time has come. False if the receiver is down or overloaded."""
        delivery, answered = self._read(full_id), True
        if delivery and delivery.next_at and delivery.next_at <= time.time():
            attempt = self._send(full_id, delivery)
            answered = attempt.status_code not in (None, *OVERLOADED)
            self._record(full_id, delivery, attempt)
        self.resume(full_id)
        return answered

    def resume(self, full_id: str) -> None:
        if (delivery := self._read(full_id)) and delivery.next_at:
            self._schedule(full_id, delivery)
        else:
            self._store.delete(f"{DUE}/{full_id}")

    def _send(self, full_id: str, delivery: Delivery) -> WebhookAttempt:
        (tenant, subject), now = full_id.split("/"), datetime.fromtimestamp(time.time(), UTC)
        event_id = f"evt_{hashlib.sha256(full_id.encode()).hexdigest()[:32]}"
        event = {"id": event_id, "object": "event", "created_at": delivery.created_at}
        body = json.dumps(event | {"type": delivery.event, "data": {"id": subject}})
        attempt = WebhookAttempt(at=int(now.timestamp()))
        try:
            headers = {
                "Content-Type": "application/json",
                "webhook-id": event_id,
                "webhook-timestamp": str(attempt.at),
                "webhook-signature": Signer(self._secret(tenant)).sign(event_id, now, body),
            }
            status = self._outbound.post(delivery.url, body.encode(), headers, SEND_SECONDS)
        except OutboundError as error:
            attempt.error = str(error)
        else:
            attempt.status_code = status
            attempt.error = None if 200 <= status < 300 else f"the receiver answered {status}"
        return attempt

    def _record(self, full_id: str, before: Delivery, attempt: WebhookAttempt) -> None:
        """While the receiver was answering, the caller may have deleted it or asked again."""
        if (delivery := self._read(full_id)) is None:
            return
        delivery.attempts = [*delivery.attempts, attempt][-MOST_ATTEMPTS_LOGGED:]
        if delivery.next_at == before.next_at:
            pause = PAUSES[delivery.failures] if delivery.failures < len(PAUSES) else None
            delivery.failures = delivery.failures + 1 if attempt.error else 0
            delivery.next_at = None
            if attempt.error and pause and attempt.status_code != GONE:
                delivery.next_at = time.time() + pause * random.uniform(1, 1.1)
        if attempt.error:
            log.warning("the webhook of %s failed: %s", full_id, attempt.error)
            with redis_may_fail():
                self._fleet.add(SERVICE, {"webhook_failures": 1})
        self._write(full_id, delivery)

    def _secret(self, tenant: str) -> str:
        if secret := self._settings.secret_of(tenant):
            return secret.get_secret_value()
        setting = "LENSQ_WEBHOOK_SECRET" if self._settings.tenants is None else "a webhook_secret"
        raise OutboundError(f"there is no secret to sign it with; the operator must set {setting}")

    def _mark_due(self, full_id: str, delivery: Delivery) -> None:
        self._store.put(f"{DUE}/{full_id}", b"")
        self._schedule(full_id, delivery)

    def _schedule(self, full_id: str, delivery: Delivery) -> None:
        assert delivery.next_at
        receiver = f"{full_id.partition('/')[0]} {urlsplit(delivery.url).netloc.rpartition('@')[2]}"
        with redis_may_fail():
            self._task_queue.schedule(
                Task("notify", full_id, receiver), delivery.next_at - time.time()
            )

    def _read(self, full_id: str) -> Delivery | None:
        return read_record(self._store, f"{LOG}/{full_id}", Delivery)

    def _write(self, full_id: str, delivery: Delivery) -> None:
        self._store.put(f"{LOG}/{full_id}", delivery.model_dump_json().encode())
