"""The Triton kernels against the reference: on a CUDA device if there is one, else interpreted."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from lensq.kernels.awq import AwqWeight
from lensq.kernels.blocks import BLOCK_TOKENS, cache_shape
from lensq.kernels.check import TOLERANCES, KernelMismatchError, Shapes, check
from lensq.kernels.layout import AttentionMetadata, Segments
from lensq.kernels.reference import Kernels
from lensq.kernels.shared_prefixes import COLUMNS, prefix_table
from lensq.kernels.triton.awq_linear import split_inputs
from lensq.kernels.triton.backend import TritonKernels
from lensq.kernels.triton.decode_attention import MOST_SPLITS, count_splits
from lensq.kernels.triton.tiles import AWQ_ROWS, Chip
from tests.kernels.triton_compile import Misaligned

pytestmark = pytest.mark.slow

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_matches(operation, dtype, kernels=None, **sizes):
    errors = check(kernels or TritonKernels(), Shapes(**sizes), DEVICE, dtype, (operation,))
    assert errors[operation] <= TOLERANCES[dtype]


def kernels_for(**chip):
    kernels = TritonKernels()
    kernels.chip = replace(kernels.chip, **chip)
    return kernels


def int32(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


@every_dtype
def test_linear_matches(dtype):
    assert_matches("linear", dtype, inner=1000, sequences=((5, 5),))


@pytest.mark.skipif(
    DEVICE.type == "cuda" and Chip.current().capability < 89, reason="This card has no fp8"
)
@pytest.mark.parametrize("width", [72, 1040])
def test_fp8_linear_matches(width):
    sizes = Shapes(width=width, inner=16, sequences=((3, 3),))
    errors = check(kernels_for(capability=89), sizes, DEVICE, torch.bfloat16, ("fp8_linear",))
    assert errors["fp8_linear"] <= TOLERANCES[torch.bfloat16]


@every_dtype
@pytest.mark.parametrize(
    ("layer", "tokens"),
    [((32, 136, 32), (1, 257)), ((64, 8, 32), (17,)), ((128, 8, 64), (16,)), ((256, 8, 128), (1,))],
    ids=str,
)
def test_awq_linear_matches(layer, tokens, dtype):
    assert_matches("awq_linear", dtype, awq=layer, awq_tokens=tokens)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("tokens", [64, 65, 256, 257])
def test_awq_linear_matches_in_the_larger_16_bit_tiles(tokens, dtype):
    assert_matches("awq_linear", dtype, awq=(128, 24, 64), awq_tokens=(tokens,))


def test_awq_linear_matches_when_the_last_split_is_short():
    assert split_inputs(320, 1, AWQ_ROWS[0], TritonKernels().chip) == 128
    assert_matches("awq_linear", torch.float16, awq=(320, 24, 64), awq_tokens=(3,))


@every_dtype
@pytest.mark.parametrize("tokens", [1, AWQ_ROWS[-1] + 1])
def test_awq_columns_come_out_in_the_order_of_the_format(tokens, dtype):
    counting = 0x75316420
    words = int32([[counting, -1]] * 32)
    scales = torch.ones(1, 16, dtype=torch.float16, device=DEVICE)
    product = TritonKernels().awq_linear(AwqWeight(words, int32([[0, counting]]), scales))
    y = product(torch.full((tokens, 32), 1 / 32, dtype=dtype, device=DEVICE))
    assert y.tolist() == [[*range(8), *range(15, 7, -1)]] * tokens


def test_awq_groups_that_a_tile_would_straddle_are_refused():
    with pytest.raises(ValueError, match="not 48"):
        assert_matches("awq_linear", torch.float32, awq=(96, 8, 48))


@every_dtype
@pytest.mark.parametrize("head_size", [64, 96, 128])
def test_norm_heads_matches(head_size, dtype):
    assert_matches("norm_heads", dtype, heads=9, head_size=head_size, sequences=((3, 3),))


@every_dtype
@pytest.mark.parametrize(("heads", "head_size"), [(16, 64), (16, 72), (16, 80), (3, 8)])
def test_tower_rope_matches(heads, head_size, dtype):
    sizes = {"tower_heads": heads, "tower_head_size": head_size}
    assert_matches("tower_rope", dtype, sequences=((3, 3),), **sizes)


@every_dtype
@pytest.mark.parametrize("operation", ["add_rms_norm", "add_layer_norm", "gated_silu"])
@pytest.mark.parametrize("width", [7, 1024, 3420])
def test_row_operations_match(operation, width, dtype):
    sizes = {"width": width, "tower_width": width, "inner": width}
    assert_matches(operation, dtype, sequences=((5, 5),), **sizes)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(9, 3, 64), (5, 5, 96), (28, 4, 128), (2, 1, 8)]
)
def test_rope_and_store_matches(heads, kv_heads, head_size, dtype):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    assert_matches("rope_and_store", dtype, sequences=((1, 0), (1, 33), (6, 19)), **sizes)


@every_dtype
@pytest.mark.parametrize(
    ("group", "head_size"),
    [(1, 96), (3, 64), (4, 96), (6, 128), (7, 64), (8, 128), (20, 8)],
)
def test_paged_attention_matches(group, head_size, dtype):
    assert_matches("paged_attention", dtype, heads=2 * group, kv_heads=2, head_size=head_size)


@every_dtype
@pytest.mark.parametrize(("processors", "splits"), [(1, 1), (10, 7), (132, MOST_SPLITS)], ids=str)
def test_decodes_match_however_they_are_split(processors, splits, dtype):
    contexts = (4200, 0, 128, 129, 1, 256)
    kernels = kernels_for(processors=processors)
    assert count_splits(len(contexts), max(contexts), kernels.chip) == splits
    sequences = tuple((1, context) for context in contexts)
    assert_matches("paged_attention", dtype, kernels, heads=3, kv_heads=1, sequences=sequences)


GROUPS = {
    "groups of one": ((2, (33,)), (9, (150,))),
    "several, with loners and padding": Shapes.shared_prefixes,
    "all but the last block": ((8, (129, 130, 144)),),
    "more members than a tile holds": ((17, tuple(range(273, 284))), (1, (17, 32))),
    "no group, as when graphs are captured": ((0, (0, 0)),),
}


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize(
    ("dtype", "processors", "group", "head_size"),
    [(torch.float32, 1, 3, 64), (DTYPES[-1], 108, 7, 96)],
    ids=str,
)
def test_decodes_that_share_a_prefix_match(name, dtype, processors, group, head_size):
    sizes = {"heads": group, "kv_heads": 1, "head_size": head_size, "shared_prefixes": GROUPS[name]}
    assert_matches("grouped_attention", dtype, kernels_for(processors=processors), **sizes)


@pytest.mark.parametrize("processors", [1, 132])
def test_a_prefix_longer_than_its_splits_matches(processors):
    kernels = kernels_for(processors=processors)
    assert_matches("grouped_attention", torch.float16, kernels, shared_prefixes=((19, (305, 440)),))


def test_the_check_notices_a_wrong_prefix():
    class Wrong(Kernels):
        def paged_attention(self, queries, cache, metadata):
            return super().paged_attention(queries, cache, metadata) + (
                metadata.shared_prefixes is not None
            )

    with pytest.raises(KernelMismatchError, match="grouped_attention"):
        check(Wrong(), Shapes(), DEVICE, torch.float32, ("paged_attention", "grouped_attention"))


def test_a_group_reads_its_prefix_through_one_members_table():
    """The second member's table points at NaN where the prefix is."""
    cache = torch.full(cache_shape(3, 1, 64), 2.0, device=DEVICE)
    cache[:, 2] = torch.nan
    shared_prefixes = int32(prefix_table([(1, [0, 1])], 2).tolist())
    tables = int32([[0, 1], [2, 1]])
    metadata = AttentionMetadata(
        int32([0, 1, 2]), int32([17, 18]), tables, int32([16, 17]), 2, 1, shared_prefixes
    )
    attended = TritonKernels().paged_attention(torch.ones(2, 1, 64, device=DEVICE), cache, metadata)
    torch.testing.assert_close(attended, torch.full_like(attended, 2.0))


@every_dtype
def test_a_step_of_padding_alone_gives_zeros(dtype):
    assert_matches("paged_attention", dtype, sequences=((1, 0),) * 3)


@every_dtype
@pytest.mark.parametrize("head_size", [8, 64, 72, 80, 96, 128])
def test_tower_attention_matches(head_size, dtype):
    assert_matches("tower_attention", dtype, tower_head_size=head_size, segments=(1, 64, 257, 31))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="Another chip's tiles may not fit this one")
@pytest.mark.parametrize("operation", ["paged_attention", "tower_attention"])
def test_hopper_tiles_match(operation):
    kernels = kernels_for(capability=90)
    assert_matches(operation, torch.float16, kernels, head_size=96, tower_head_size=72)


@pytest.mark.parametrize("operation", ["rope_and_store", "paged_attention", "tower_attention"])
def test_index_tensors_need_no_alignment(operation):
    assert_matches(operation, torch.float16, Misaligned(), sequences=((1, 200), (9, 40)))


def lengths(least, most):
    """Any length, and often one beside the edge of a block, tile or split."""
    edges = [edge + step for edge in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
    return st.integers(least, most) | st.sampled_from([n for n in edges if n <= most])


@st.composite
def steps(draw):
    decodes = [(1, context) for context in draw(st.lists(lengths(0, 400), max_size=4))]
    chunk = st.tuples(lengths(2, 70), lengths(0, 140))
    chunks = draw(st.lists(chunk, min_size=0 if decodes else 1, max_size=4))
    return (*decodes, *((count, cached + count) for count, cached in chunks))


@settings(max_examples=10)
@given(steps(), st.sampled_from([1, 3, 7]), st.sampled_from([1, 2, 108]), st.sampled_from(DTYPES))
def test_any_mix_of_sequences_matches(sequences, group, processors, dtype):
    kernels = kernels_for(processors=processors)
    assert_matches("paged_attention", dtype, kernels, heads=group, kv_heads=1, sequences=sequences)


@settings(max_examples=6)
@given(st.lists(lengths(1, 130), min_size=1, max_size=9), st.sampled_from(DTYPES))
def test_any_mix_of_segments_matches(segments, dtype):
    assert_matches("tower_attention", dtype, tower_heads=1, segments=tuple(segments))


def test_tower_inputs_may_each_have_their_own_stride():
    generator = torch.Generator().manual_seed(0)
    wide = [torch.randn(70, n, 2, 80, generator=generator).to(DEVICE) for n in (1, 2, 3)]
    inputs = [*(x[:, -1] for x in wide), Segments.of((66, 4), DEVICE)]
    expected = Kernels().tower_attention(*inputs)
    torch.testing.assert_close(TritonKernels().tower_attention(*inputs), expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_the_range_of_exp_are_stable(sign):
    """Every score is the same, about 800 from zero, so each query averages the values it sees."""
    cache = torch.full(cache_shape(20, 1, 64), 10.0, device=DEVICE)
    cache[1] = torch.arange(320, device=DEVICE).view(20, 1, BLOCK_TOKENS, 1)
    tables = int32([list(range(20))] * 2)
    metadata = AttentionMetadata(
        int32([0, 1, 3]), int32([301, 101]), tables, int32([300, 99, 100]), 1, 2
    )
    queries = torch.full((3, 1, 64), sign * 10.0, device=DEVICE)
    attended = TritonKernels().paged_attention(queries, cache, metadata)
    assert attended[:, 0, 0].tolist() == pytest.approx([150, 49.5, 50], rel=1e-3)


def test_blocks_past_two_to_the_31_elements_are_reached(tmp_path):
    last = 2**31 // (BLOCK_TOKENS * 64) + 1
    shape = cache_shape(last + 1, 1, 64)
    if DEVICE.type == "cuda":
        huge = torch.empty(shape, dtype=torch.float16, device=DEVICE)
    else:
        # A sparse file: only the pages that are touched take up memory or disk.
        path, size = tmp_path / "cache", math.prod(shape)
        huge = torch.from_file(str(path), shared=True, size=size, dtype=torch.float16).view(shape)
        path.unlink()
    qkv = torch.randn(4, 4, 64, generator=torch.Generator().manual_seed(0)).to(huge)
    angles = torch.ones(4, 32, device=DEVICE)

    def run(kernels, cache, block):
        slots = block * BLOCK_TOKENS + int32([-BLOCK_TOKENS, 0, 1, 2])
        metadata = AttentionMetadata(
            int32([0, 1, 4]), int32([1, 3]), int32([[block - 1], [block]]), slots, 1, 3
        )
        queries = kernels.rope_and_store(qkv, angles.cos(), angles.sin(), cache, slots)
        return kernels.paged_attention(queries, cache, metadata), cache[:, block, :, :3]

    expected = run(Kernels(), huge.new_zeros(cache_shape(2, 1, 64)), 1)
    torch.testing.assert_close(run(TritonKernels(), huge, last), expected, atol=4e-3, rtol=4e-3)


@pytest.fixture
def grids(monkeypatch):
    """The grid of each launch. No kernel runs."""
    grids = []
    monkeypatch.setattr(
        "triton.KernelInterface.__getitem__", lambda _, grid: lambda *_, **__: grids.append(grid)
    )
    return grids


def test_awq_decodes_fill_the_chip_and_read_each_word_once(grids):
    with torch.device("meta"):
        words = torch.empty(29696, 1024, dtype=torch.int32)
        weight = AwqWeight(words, words[:232], torch.empty(232, 8192, dtype=torch.float16))
        product = kernels_for(processors=108).awq_linear(weight)
        for tokens in (1, 256):
            product(torch.empty(tokens, 29696, dtype=torch.float16))
    assert grids == [(1, 64, 6), (1, 8), (1, 64, 6), (256, 8)]


def test_decodes_launch_from_shapes_alone(grids):
    """A CUDA graph cannot read tensors on the host. Meta tensors raise if anything tries."""
    kernels = TritonKernels()
    kernels.chip = Chip(processors=8)
    with torch.device("meta"):
        indices = (torch.empty(shape, dtype=torch.int32) for shape in (3, 2, (2, 512), 2))
        metadata = AttentionMetadata(*indices, decodes=2, longest_query=1)
        queries, cache = torch.empty(2, 6, 64), torch.empty(cache_shape(9, 2, 64))
        for shared_prefixes in (None, torch.empty(2, COLUMNS, dtype=torch.int32)):
            kernels.paged_attention(
                queries, cache, replace(metadata, shared_prefixes=shared_prefixes)
            )
    assert grids == [(2, 2, 8), (2, 6), (2, 2, 8), (2, 2, 8), (2, 6)]


@pytest.mark.parametrize("operation", ["paged_attention", "tower_attention"])
def test_heads_too_large_for_the_tiles_are_refused(operation):
    with pytest.raises(ValueError, match="up to 128, not 256"):
        assert_matches(operation, torch.float32, head_size=256, tower_head_size=256)
