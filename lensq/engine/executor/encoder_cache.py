"""Image rows for a step, computed once and kept within a bound in bytes."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.models.family import Encoder
from lensq.engine.request import ImageSpan
from lensq.kernels.transfers import upload

SpanKey = tuple[str, bytes]  # tenant, digest
Pack = dict[SpanKey, ImageSpan]  # spans that go through the tower together
TURNS = 3  # packs that each core encodes before any is cut and may be evicted


@dataclass(frozen=True)
class Wanted:
    """Rows `start` to `end - 1` of a tenant's span."""

    tenant: str
    span: ImageSpan
    start: int
    end: int

    @property
    def key(self) -> SpanKey:
        return self.tenant, self.span.digest


class EncoderCache:
    """A miss is recomputed, so the scheduler never waits on this cache.

    A span that a step leaves unfinished is kept even past the limit. So an image that takes several
    steps to prefill is encoded once, however large it is.
    """

    def __init__(self, encoder: Encoder, runtime: RuntimeConfig, limit: int) -> None:
        self.size = 0
        self._encoder, self._runtime, self._limit = encoder, runtime, limit
        self._rows: OrderedDict[SpanKey, Tensor] = OrderedDict()  # least recently used first

    def rows(self, wanted: list[Wanted]) -> list[Tensor]:
        """A step may want a few rows each of many large spans, so none is held whole for long."""
        missing = {x.key: x.span for x in wanted if x.key not in self._rows}
        unfinished = {x.key for x in wanted if x.end < x.span.length}
        found: dict[int, Tensor] = {}

        def cut_and_evict() -> None:
            for n, x in enumerate(wanted):
                if n not in found and x.key in self._rows:
                    self._rows.move_to_end(x.key)
                    cut = self._rows[x.key][x.start : x.end]
                    found[n] = cut if len(cut) == x.span.length else cut.clone()
            self._evict(sparing=unfinished)

        cut_and_evict()  # the hits first, before a new span can push them out
        for pack, encoded in self._encoded(list(self._packs(missing))):
            self._keep(pack, encoded)
            del encoded  # before the next pack needs room
            cut_and_evict()
        return [found[n] for n in range(len(wanted))]

    def _evict(self, sparing: set[SpanKey]) -> None:
        while self.size > self._limit:
            if not (oldest := next((key for key in self._rows if key not in sparing), None)):
                return
            self.size -= self._rows.pop(oldest).nbytes

    def _packs(self, spans: dict[SpanKey, ImageSpan]) -> Iterator[Pack]:
        pack: Pack = {}
        size = 0
        for key, span in spans.items():
            if pack and size + span.pixels.nbytes > self._runtime.pack_bytes:
                yield pack
                pack, size = {}, 0
            pack[key] = span
            size += span.pixels.nbytes
        if pack:
            yield pack

    def _encoded(self, packs: list[Pack]) -> Iterator[tuple[Pack, list[Tensor]]]:
        """Small packs of one size go side by side, as far as they come out even."""
        kernels = self._runtime.kernels
        for size, run in groupby(packs, _bytes_of):
            alike, small = list(run), size <= self._runtime.pack_bytes and kernels.parallelism > 1
            even = alike[: len(alike) - len(alike) % kernels.parallelism] if small else []
            for first in range(0, len(even), TURNS * kernels.parallelism):
                some = even[first : first + TURNS * kernels.parallelism]
                yield from zip(some, kernels.map_parallel(self._encode, some), strict=True)
            yield from ((pack, self._encode(pack)) for pack in alike[len(even) :])

    def _encode(self, pack: Pack) -> list[Tensor]:
        return self._encoder([upload(x.pixels, self._runtime.device) for x in pack.values()])

    def _keep(self, pack: Pack, encoded: list[Tensor]) -> None:
        for (key, span), rows in zip(pack.items(), encoded, strict=True):
            if len(rows) != span.length:
                raise ValueError(f"an image gave {len(rows)} rows for {span.length} positions")
            self._rows[key] = rows.clone()  # a slice would keep its whole pack alive
            self.size += rows.nbytes


def _bytes_of(pack: Pack) -> int:
    return sum(span.pixels.nbytes for span in pack.values())
