"""Give a call that is sent twice the same batch id both times.

`batches/keys/<tenant>/<digest>` is an `IdempotencyRecord`. OpenAI's SDK sends no idempotency key,
only the number of its retry. So a retry is matched with the latest recent call with the same body.
"""

import hashlib
import re
import time
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from lensq.infra.store.base import Store
from lensq.protocol.errors import JobError
from lensq.service.files import newest_first

KEYS = "batches/keys"
KEY_NAME = re.compile(r"[0-9a-f]{64}")
RETRY_SECONDS = 1500  # the SDK waits ten minutes for an answer, and tries twice more


@dataclass(frozen=True)
class Call:
    idempotency_key: str | None = None
    is_retry: bool = False
    at: float = field(default_factory=time.time)


class IdempotencyRecord(BaseModel):
    format: Literal[1] = 1
    batch_id: str
    digest: str
    is_retry: bool
    at: float


def batch_id_for(store: Store, tenant: str, call: Call, body: str) -> str:
    digest = hashlib.sha256(body.encode()).hexdigest()
    name = hashlib.sha256(f"{call.idempotency_key}".encode()).hexdigest()
    key = f"{KEYS}/{tenant}/{name if call.idempotency_key else digest}"
    ours = IdempotencyRecord(
        batch_id=f"batch_{newest_first()}", digest=digest, is_retry=call.is_retry, at=call.at
    )
    if store.create(key, record := ours.model_dump_json().encode()):
        return ours.batch_id
    earlier = IdempotencyRecord.model_validate_json(store.get(key) or record)
    if call.idempotency_key:
        if earlier.digest != digest:
            raise JobError("idempotency_conflict", "this Idempotency-Key has another request")
        return earlier.batch_id
    overtaken = earlier.is_retry and earlier.at > call.at  # by our own retry
    if overtaken or (call.is_retry and earlier.at > call.at - RETRY_SECONDS):
        return earlier.batch_id
    store.put(key, record)
    return ours.batch_id
