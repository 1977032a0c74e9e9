"""One job on a server."""

import math
import time

from lensq.client.answer import Answer, SchemaLike
from lensq.client.connection import Connection
from lensq.client.errors import FailedError
from lensq.protocol.answer_line import AnswerLine, require_whole_json
from lensq.protocol.errors import Problem
from lensq.protocol.job import JobObject

WAIT_SECONDS = 30  # less than a proxy lets a call stay silent


class Job:
    """`state` is the API's job as it was last seen."""

    def __init__(self, connection: Connection, body: object, schema: SchemaLike | None) -> None:
        self.state = JobObject.model_validate(body)
        self.id = self.state.id
        self._connection, self._schema = connection, schema

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.state.status}>"

    def refresh(self) -> JobObject:
        return self._call("GET")

    def wait(self, timeout: float = math.inf) -> Answer:
        """Raises `FailedError` if there is no answer. After a `TimeoutError` the job goes on."""
        deadline = time.monotonic() + timeout
        while not self.state.ended:
            left = max(0, min(deadline - time.monotonic(), WAIT_SECONDS))
            if not self._call("GET", wait=math.ceil(left)).ended and time.monotonic() >= deadline:
                raise TimeoutError(f"{self.id} is still {self.state.status}")
        is_json, result = self._schema is not None, self.state.result
        cancelled = Problem(code="job_cancelled", message="the job was cancelled")
        outcome = require_whole_json(result) if result and is_json else result
        outcome = outcome or self.state.error or cancelled
        if isinstance(outcome, Problem):
            raise FailedError(outcome.code, outcome.message)
        return Answer.of(AnswerLine.of(None, None, outcome, is_json), outcome, self._schema)

    def cancel(self) -> JobObject:
        return self._call("POST", "/cancel")

    def delete(self) -> None:
        self._connection.delete(f"/jobs/{self.id}")

    def _call(self, method: str, action: str = "", wait: int = 0) -> JobObject:
        path, headers = f"/jobs/{self.id}{action}", {"Prefer": f"wait={wait}"}
        answer = self._connection.call(method, path, headers=headers)
        self.state = JobObject.model_validate_json(answer.content)
        return self.state
