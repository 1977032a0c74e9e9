"""Image rows for a step, computed once and kept within a bound in bytes."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor

from lensq.engine.models.family import Encoder
from lensq.engine.request import ImageSpan

Key = tuple[str, bytes]  # tenant, digest


class EncoderCache:
    """A miss is recomputed, so the scheduler never waits on this cache.

    It keeps the rows of the latest step even past its limit. So an image that takes several steps
    to prefill is encoded once, however large it is.
    """

    def __init__(self, encoder: Encoder, device: torch.device, limit: int, pack_bytes: int) -> None:
        self.size = 0
        self._encoder, self._device = encoder, device
        self._limit, self._pack_bytes = limit, pack_bytes
        self._rows: OrderedDict[Key, Tensor] = OrderedDict()  # least recently used first

    def rows(self, wanted: list[tuple[str, ImageSpan]]) -> list[Tensor]:
        """The rows of each tenant's span."""
        keys = [(tenant, span.digest) for tenant, span in wanted]
        missing = {
            key: span for key, (_, span) in zip(keys, wanted, strict=True) if key not in self._rows
        }
        for pack in self._packs(missing):
            self._encode(pack)
        for key in keys:
            self._rows.move_to_end(key)
        in_use = len(set(keys))
        while self.size > self._limit and len(self._rows) > in_use:
            self.size -= self._rows.popitem(last=False)[1].nbytes
        return [self._rows[key] for key in keys]

    def _packs(self, spans: dict[Key, ImageSpan]) -> Iterator[dict[Key, ImageSpan]]:
        pack: dict[Key, ImageSpan] = {}
        size = 0
        for key, span in spans.items():
            if pack and size + span.pixels.nbytes > self._pack_bytes:
                yield pack
                pack, size = {}, 0
            pack[key] = span
            size += span.pixels.nbytes
        if pack:
            yield pack

    def _encode(self, pack: dict[Key, ImageSpan]) -> None:
        pixels = [torch.from_numpy(span.pixels) for span in pack.values()]
        views = [view.to(self._device, non_blocking=True) for view in pixels]
        for (key, span), rows in zip(pack.items(), self._encoder(views), strict=True):
            if len(rows) != span.length:
                raise ValueError(f"an image gave {len(rows)} rows for {span.length} positions")
            self._rows[key] = rows.clone()  # a slice would keep its whole pack alive
            self.size += rows.nbytes
