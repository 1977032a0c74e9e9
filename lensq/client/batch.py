"""One batch on a server."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from tempfile import SpooledTemporaryFile

from lensq.client.answer import Answer, SchemaLike
from lensq.client.connection import Connection
from lensq.client.errors import FailedError
from lensq.protocol.batch import NEXT_HEADER, OUTPUT_KINDS, BatchObject, OutputKind
from lensq.protocol.result_line import ResultLine

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1
PARTS = 64  # asked for at once, so that a download which breaks off loses little
SPOOL_BYTES = 2**24

OnProgress = Callable[[BatchObject], object]


class Batch:
    """`state` is the API's batch as it was last seen. Nothing here cancels it but `cancel`."""

    def __init__(self, connection: Connection, body: object, schema: SchemaLike | None) -> None:
        self.state = BatchObject.model_validate(body)
        self.id = self.state.id
        self.skipped: list[str] = []  # what `submit_batch` passed over in a local folder
        self._connection, self._schema, self._path = connection, schema, f"/batches/{self.id}"

    def __repr__(self) -> str:
        return f"<Batch {self.id} {self.state.status}>"

    def refresh(self) -> BatchObject:
        return self._call("GET")

    def progress(self, timeout: float = math.inf) -> Iterator[BatchObject]:
        """Its state about once a second, until it has ended.

        Raises `FailedError` if its input could not be read, and `TimeoutError`.
        """
        deadline, pause = time.monotonic() + timeout, FIRST_PAUSE
        while not (state := self.refresh()).ended:
            yield state
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self.id} is still {state.status}")
            time.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)
        if state.status == "failed" and state.errors:
            raise FailedError(state.errors.data[0].code, state.errors.data[0].message)
        yield state

    def wait(self, timeout: float = math.inf) -> BatchObject:
        for _ in self.progress(timeout):
            pass
        return self.state

    def results(self, wait: bool = True) -> Iterator[Answer]:
        """One for each row, failed or not, as it finishes. Without `wait`, only those so far."""
        for line in self.lines(wait=wait):
            yield Answer.of(line.as_answer(), line.outcome, self._schema)

    def lines(
        self,
        output_kinds: Sequence[OutputKind] = OUTPUT_KINDS,
        wait: bool = True,
        on_progress: OnProgress = lambda _: None,
    ) -> Iterator[ResultLine]:
        """As `results`, in the shape of the output file and the error file."""
        cursors = dict.fromkeys(output_kinds, 0)
        for state in self.progress():
            on_progress(state)
            for kind in output_kinds:
                cursors[kind] = yield from self._lines_after(kind, cursors[kind])
            if not wait:
                return

    def cancel(self) -> BatchObject:
        """Rows that are done are kept. It takes a few seconds to end."""
        return self._call("POST", "/cancel")

    def retry(self) -> Batch:
        """A new batch of this one's failed rows."""
        return Batch(self._connection, self._connection.create(f"{self._path}/retry"), self._schema)

    def delete(self) -> None:
        self._connection.delete(self._path)

    def _call(self, method: str, action: str = "") -> BatchObject:
        answer = self._connection.call(method, self._path + action)
        self.state = BatchObject.model_validate_json(answer.content)
        return self.state

    def _lines_after(self, kind: OutputKind, cursor: int) -> Generator[ResultLine, None, int]:
        """Each download is whole before a line of it is given out, so no retry repeats one."""
        while True:
            with SpooledTemporaryFile(SPOOL_BYTES) as body:
                asked = {"after": cursor, "parts": PARTS}
                answer = self._connection.call("GET", f"{self._path}/{kind}", body, params=asked)
                yield from map(ResultLine.model_validate_json, body)
            before, cursor = cursor, int(answer.headers[NEXT_HEADER])
            if cursor < before + PARTS:
                return cursor
