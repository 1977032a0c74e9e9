"""Launch configurations.

A model on a chip has one configuration for each kernel, whatever a step holds, so nothing is tuned
or compiled once every kernel has run. The AWQ matmul alone has one for each of `AWQ_ROWS`. They
are chosen by shared memory and register use.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch

LARGEST_HEAD = 128
SMALLEST_DOT = 16
PROGRAMS_PER_PROCESSOR = 4
# The share of a row that one program of an elementwise kernel takes.
PROGRAM_COLUMNS = 1024
# The tokens that an AWQ tile can hold, and its outputs: 64 bytes from each row of words.
AWQ_ROWS = (16, 64, 128, 256)
AWQ_COLUMNS = 128


@dataclass(frozen=True)
class Chip:
    """What a launch needs to know of the device. The defaults are an A100's."""

    capability: int = 80
    processors: int = 108

    @classmethod
    def current(cls) -> Self:
        """The current CUDA device, or the defaults where only Triton's interpreter can run."""
        if not torch.cuda.is_available():
            return cls()
        device = torch.cuda.get_device_properties(torch.cuda.current_device())
        return cls(10 * device.major + device.minor, device.multi_processor_count)


class Tile(NamedTuple):
    """An attention program holds `rows` query rows, and reads `keys` keys at a time."""

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread


class AwqTile(NamedTuple):
    """An AWQ program holds `rows` tokens, and reads `depth` inputs of one group at a time."""

    rows: int
    depth: int
    warps: int
    stages: int


# Float32 matmuls run without tensor cores, as unrolled multiply-adds: larger tiles would spill.
_FLOAT32 = Tile(32, 32, 8, 1)


@cache
def tower_tile(capability: int, dtype: torch.dtype, head_size: int) -> Tile:
    """Except for Hopper's, tiles fit 99 KiB of shared memory, the least that any chip has."""
    _require_head(head_size)
    if dtype == torch.float32:
        return _FLOAT32
    if capability == 90:
        # At 128 registers two programs share a processor, so one's softmax overlaps the other's
        # matmuls. Larger heads would spill inside the loop.
        return Tile(128, 64, 8, 3, registers=128 if head_size <= 80 else None)
    # Four warps read each key from shared memory half as often as eight, while registers last.
    if head_size <= 64:
        return Tile(128, 64, 4, 3)
    return Tile(128, 32, 4, 3) if head_size <= 96 else Tile(128, 64, 8, 3)


@cache
def prefill_tile(capability: int, dtype: torch.dtype, head_size: int) -> Tile:
    """The tower's tile, with as many keys in flight."""
    return _paged(tower_tile(capability, dtype, head_size))


@cache
def decode_tile(dtype: torch.dtype, head_size: int, group: int) -> Tile:
    """The fewest rows that hold a group. Decoding waits on memory, so all chips share a tile."""
    _require_head(head_size)
    rows = max(SMALLEST_DOT, power_of_two(group))
    if dtype == torch.float32:
        return _FLOAT32._replace(rows=rows)
    return _paged(Tile(rows, 64 if head_size <= 64 else 32, 4, 3))


@cache
def prefix_tile(dtype: torch.dtype, head_size: int, group: int) -> Tile:
    """The decodes' tile, with rows for the query heads of several sequences."""
    tile = decode_tile(dtype, head_size, group)
    return tile._replace(rows=max(tile.rows, _FLOAT32.rows if dtype == torch.float32 else 64))


@cache
def awq_tile(dtype: torch.dtype, tokens: int, group_size: int) -> AwqTile:
    """The smallest tile that holds every token, so that each word is read and unpacked once.

    Float32 has registers for the smallest alone. Its programs share words through the L2 cache.
    """
    if dtype == torch.float32:
        return AwqTile(AWQ_ROWS[0], SMALLEST_DOT, 4, 2)
    rows = next(rows for rows in AWQ_ROWS if rows >= tokens)
    return AwqTile(rows, min(64, group_size), 4, 4) if rows <= 64 else AwqTile(rows, 32, 8, 4)


def warps_for(elements: int) -> int:
    """Warps for a program with no matmul: about 16 elements a thread, up to 8 warps."""
    return min(8, power_of_two(ceil_div(elements, 16 * 32)))


# Triton has these two as well, but wrapped in a way that costs microseconds on each launch.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _paged(tile: Tile) -> Tile:
    """Triton divides a loop's stages between the block table's load and the loads that need it."""
    return tile._replace(stages=2 * tile.stages - 1)


def _require_head(head_size: int) -> None:
    if head_size > LARGEST_HEAD:
        raise ValueError(f"The Triton kernels take heads of up to {LARGEST_HEAD}, not {head_size}")
