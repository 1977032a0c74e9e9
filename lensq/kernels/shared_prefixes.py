"""Decodes whose block tables start alike, so that attention can read those blocks once for all."""

from itertools import pairwise

import numpy as np
import numpy.typing as npt

from lensq.kernels.blocks import BLOCK_TOKENS

Integers = npt.NDArray[np.int32]
SharedPrefix = tuple[
    int, list[int]
]  # the blocks in a prefix, and the sequences that start with them

# A sequence's row of `Pages.groups`. It holds its prefix in tokens, its group's size, its rank in
# the group, and the row at which the group starts in the last column, which lists all members.
PREFIX, SIZE, RANK, FIRST, MEMBER = range(5)
COLUMNS = 5
# Groups cost a launch and a merge, so they need a prefix this long and must save this share.
LEAST_BLOCKS, LEAST_SAVED = 4, 0.25


def find_shared_prefixes(tables: Integers, contexts: list[int]) -> list[SharedPrefix]:
    """No prefix holds a sequence's last token. Where prefixes nest, the one depth that saves the
    most reads decides who is grouped."""
    if tables.shape[1] <= LEAST_BLOCKS:
        return []
    limits = (np.array(contexts, np.int32) - 1) // BLOCK_TOKENS
    able = np.flatnonzero(limits >= LEAST_BLOCKS)
    if len(set(tables[able, LEAST_BLOCKS - 1].tolist())) == len(able):
        return []

    order = np.array(sorted(able, key=lambda n: tables[n, : limits[n]].tobytes()))
    above, below = order[:-1], order[1:]
    usable = np.arange(tables.shape[1]) < np.minimum(limits[above], limits[below])[:, None]
    common = ((tables[above] == tables[below]) & usable).argmin(axis=1)  # blocks, with the next
    depths = np.sort(common[common >= LEAST_BLOCKS])[::-1]
    saved = depths * np.arange(1, len(depths) + 1)
    if saved.max(initial=0) * BLOCK_TOKENS < LEAST_SAVED * sum(contexts):
        return []
    cuts = np.flatnonzero(common < depths[saved.argmax()]) + 1
    return [
        (int(common[start : stop - 1].min()), order[start:stop].tolist())
        for start, stop in pairwise([0, *cuts, len(order)])
        if stop - start > 1
    ]


def prefix_table(shared_prefixes: list[SharedPrefix], sequences: int) -> Integers:
    """[sequences, COLUMNS]. A sequence in no group has a prefix of 0."""
    rows, listed = np.zeros((sequences, COLUMNS), np.int32), list[int]()
    records = []
    for blocks, members in shared_prefixes:
        size = len(members)
        records += [(blocks * BLOCK_TOKENS, size, rank, len(listed)) for rank in range(size)]
        listed += members
    rows[listed, :MEMBER] = np.reshape(records, (-1, MEMBER))
    rows[: len(listed), MEMBER] = listed
    return rows
