"""OpenAI's shapes for a page of a list, and for a deletion."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, Self

from pydantic import BaseModel

from lensq.protocol.batch import BatchObject
from lensq.protocol.file import FileObject
from lensq.protocol.job import JobObject


class ListPage[T: (JobObject, BatchObject, FileObject)](BaseModel):
    object: Literal["list"] = "list"
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: Iterator[T], limit: int) -> Self:
        found = list(islice(items, limit + 1))
        page = found[:limit]
        first, last = (page[0].id, page[-1].id) if page else (None, None)
        return cls(data=page, first_id=first, last_id=last, has_more=len(found) > limit)


class Deleted(BaseModel):
    id: str
    object: Literal["job", "batch", "file"]
    deleted: bool = True
