"""Share runs of uneven length between programs, with at most one idle program for each run.

Run i owns the tiles from (rows before it) // ROWS + i on. That always leaves it enough, and lets a
program find its run from the runs' starts alone, with no table built on the host.
"""

import triton
import triton.language as tl


def count_tiles(rows: int, runs: int, tile_rows: int) -> int:
    return rows // tile_rows + runs


@triton.jit
def locate_tile(
    tile: tl.tensor,
    starts: tl.tensor,
    runs: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """The run that owns `tile`, and the tile's first row in it, which may lie past its end."""
    origin = tl.load(starts)
    run = 0
    first_tile = 0
    beyond = runs
    while beyond - run > 1:
        middle = (run + beyond) // 2
        middle_tile = (tl.load(starts + middle) - origin) * ROWS_PER_TOKEN // ROWS + middle
        if middle_tile <= tile:
            run = middle
            first_tile = middle_tile
        else:
            beyond = middle
    return run, (tile - first_tile) * ROWS
