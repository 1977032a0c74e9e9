"""What there is to decode."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DocumentPage:
    """One page of a document. It can name a file, so that each page does not copy the whole."""

    document: Path | bytes
    number: int  # from 1


ImageSource = bytes | DocumentPage  # a whole file stands for all its pages
