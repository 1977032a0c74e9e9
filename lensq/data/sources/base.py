"""The interface that every source of rows implements."""

from collections.abc import Iterator
from typing import Protocol

from lensq.protocol.batch import Skipped
from lensq.protocol.row import BatchRow


class RowSource(Protocol):
    """A listing gives a row for each file, whose `custom_id` and `image_url` are the file's name.

    A table is one file that holds its own rows.
    """

    @property
    def skipped(self) -> Skipped:
        """What was left out, such as hidden files. It is complete once `rows` is exhausted."""

    def rows(self) -> Iterator[BatchRow]:
        """Call it once. Each row has a `line` of its own, and a bad row has a `problem`.

        Raises `JobError`, `StoreError` or `OSError` if the input cannot be read at all.
        """
