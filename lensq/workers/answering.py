"""From a prepared row to its outcome."""

import itertools
import pickle
import secrets
from collections.abc import Callable
from functools import partial
from typing import cast

from lensq.engine.request import Delta, Failure, Prompt, Request
from lensq.protocol.completion import ChatCompletion, StreamDelta
from lensq.protocol.errors import Problem
from lensq.protocol.format_hint import label_hint_for
from lensq.workers.engine_client import EngineClient
from lensq.workers.pipeline import Row
from lensq.workers.schema_request import SchemaRequest
from lensq.workers.translate import completion_of, sampling_of, stream_delta_of

_serials = itertools.count()


class _Unopened:
    """Becomes what `data` is the pickle of, once it has been sent to a child."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return pickle.loads, (self._data,)


async def answer(
    engine: EngineClient, model: str, row: Row, pickled: bytes
) -> ChatCompletion | Problem:
    fingerprint, listener = engine.loaded.result().fingerprint, None
    if row.publish:
        listener = partial(_tell, row.publish, secrets.token_hex(8), fingerprint)
    schema, labels = row.request.schema_text(), tuple(row.request.labels or ())
    kind = partial(SchemaRequest, schema=schema) if schema else Request
    serial, sampling = str(next(_serials)), sampling_of(row.request)
    prompt = cast(Prompt, _Unopened(pickled))
    letters = label_hint_for(row.request).letters
    request = kind(serial, prompt, sampling, row.tenant, row.bulk, labels, bool(listener), letters)
    outcome = await engine.answer(request, listener)
    if isinstance(outcome, Failure):
        return Problem(code=outcome.code, message=outcome.message)
    return completion_of(outcome, row.request, row.id, model, fingerprint)


def _tell(publish: Callable[[str], None], attempt: str, fingerprint: str, delta: Delta) -> None:
    piece = StreamDelta(**dict(stream_delta_of(delta, attempt)), system_fingerprint=fingerprint)
    publish(piece.model_dump_json())
