"""The interface that every destination for results implements."""

from typing import Protocol

from lensq.protocol.answer_line import AnswerLine


class ResultSink(Protocol):
    """Takes result lines in any order, from one thread at a time."""

    def write(self, line: AnswerLine) -> None: ...

    def close(self) -> None:
        """Write whatever is still buffered. A file that was passed to the sink stays open."""
