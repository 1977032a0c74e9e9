"""Tiles of attention heads whose size need not be a power of two.

Triton's tensors have power-of-two shapes. A tile of heads is therefore a tuple of one or two parts,
each [rows, width]: 96 channels are 64 + 32, and 72 are 64 + 16 with the last 8 held at zero.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _main_width(size: int) -> int:
    return max(16, 1 << (size.bit_length() - 1))


@triton.constexpr_function
def _tail_width(rest: int) -> int:
    return max(16, 1 << (rest - 1).bit_length())


@triton.jit
def head_channels(HEAD: tl.constexpr) -> tl.tuple:
    """The channel numbers of each part, as [1, width]."""
    MAIN: tl.constexpr = _main_width(HEAD)
    channels = (tl.arange(0, MAIN)[None, :],)
    if HEAD > MAIN:
        channels += (MAIN + tl.arange(0, _tail_width(HEAD - MAIN))[None, :],)
    return channels


@triton.jit
def load_heads(rows: tl.tensor, present: tl.tensor | None, HEAD: tl.constexpr) -> tl.tuple:
    """Read a head at each pointer in `rows`. Those not `present` are unread, and give zeros."""
    channels = head_channels(HEAD)
    parts = ()
    for part in tl.static_range(len(channels)):
        mask = channels[part] < HEAD
        if present is not None:
            mask &= present[:, None]
        parts += (tl.load(rows[:, None] + channels[part], mask, other=0.0),)
    return parts


@triton.jit
def store_heads(rows: tl.tensor, parts: tl.tuple, present: tl.tensor, HEAD: tl.constexpr) -> None:
    """Write a head at each pointer in `rows` that is `present`, rounded to the pointer's type."""
    channels = head_channels(HEAD)
    for part in tl.static_range(len(channels)):
        mask = present[:, None] & (channels[part] < HEAD)
        tl.store(rows[:, None] + channels[part], parts[part], mask)
