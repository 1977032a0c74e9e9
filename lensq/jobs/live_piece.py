"""A piece of a streamed answer as a worker publishes it."""

from lensq.jobs.completion import Piece


class LivePiece(Piece):
    system_fingerprint: str | None = None  # a stream's first chunks come before its result
