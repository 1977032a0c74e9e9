"""Which decodes are grouped."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.shared_prefixes import LEAST_BLOCKS, find_shared_prefixes

A, B, C = ([*range(start, start + 8)] for start in (10, 20, 30))


def grouped(tables):
    """Each sequence has one token in its last block."""
    width = max(map(len, tables), default=1)
    padded = np.array([x + [0] * (width - len(x)) for x in tables], np.int32).reshape(-1, width)
    found = find_shared_prefixes(padded, [(len(x) - 1) * BLOCK_TOKENS + 1 for x in tables])
    return sorted((blocks, sorted(members)) for blocks, members in found)


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ([], []),
        ([A, B, C], []),
        ([[*A, 1], [*B, 2], [*A, 3], [*B, 4], C], [(8, [0, 2]), (8, [1, 3])]),
        ([A, A], [(7, [0, 1])]),
        ([[*A[:3], 1, 2], [*A[:3], 3, 4]], []),
        ([A[:4] + B, A[:4] + C], []),
        ([A + B + [1], A + B + [2], A + C + [3], A + C + [4]], [(16, [0, 1]), (16, [2, 3])]),
        ([[*A, 1, 2], [*A, 1, 3], [*A, 4], [*A, 5]], [(8, [0, 1, 2, 3])]),
    ],
    ids=["none", "unlike", "two", "last token", "short", "saves little", "inner", "outer"],
)
def test_groups_are_formed_where_they_save_the_most(tables, expected):
    assert grouped(tables) == expected


@given(st.lists(st.tuples(st.integers(0, 8), st.lists(st.integers(0, 1), min_size=1, max_size=4))))
def test_members_hold_their_prefix_and_more_and_are_in_one_group(rows):
    tables = [A[:shared] + own for shared, own in rows]
    shared_prefixes = grouped(tables)
    listed = [n for _, members in shared_prefixes for n in members]
    assert len(listed) == len(set(listed))
    for blocks, members in shared_prefixes:
        assert len({tuple(tables[n][:blocks]) for n in members}) == 1 < len(members)
        assert LEAST_BLOCKS <= blocks < min(len(tables[n]) for n in members)
