"""An uploaded file, or a batch's output, as callers see it."""

import re
from typing import Literal

from pydantic import BaseModel

MAX_FILE_BYTES = 8 * 2**30


class FileObject(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


FILE_ID = re.compile(r"file-[0-9a-f]{32}(-output|-errors)?")
