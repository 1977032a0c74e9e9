import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lensq.kernels.check import OPERATIONS, KernelMismatchError, Shapes, check, tolerance
from lensq.kernels.cpu import simd
from lensq.kernels.cpu.backend import CpuKernels
from lensq.kernels.layout import Segments
from lensq.kernels.reference import Kernels

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TUNED = Shapes(width=96, inner=208, tower_width=144)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def assert_agrees(shapes, dtype, operations=OPERATIONS):
    errors = check(CpuKernels(), shapes, CPU, dtype, operations)
    assert [name for name in operations if errors[name] > tolerance(name, dtype)] == []


@both_dtypes
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (7, 1)])
@pytest.mark.parametrize(("head_size", "tower_head_size"), [(64, 64), (96, 72), (128, 80)])
def test_each_operation_agrees_with_the_reference(
    dtype, heads, kv_heads, head_size, tower_head_size
):
    sizes = {"head_size": head_size, "tower_head_size": tower_head_size}
    assert_agrees(replace(TUNED, heads=heads, kv_heads=kv_heads, **sizes), dtype)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [(Shapes(head_size=40, tower_head_size=30), torch.bfloat16), (TUNED, torch.float16)],
)
def test_odd_widths_and_float16_are_right_too(shapes, dtype):
    assert_agrees(shapes, dtype)


@both_dtypes
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.just(1) | st.integers(2, 90), st.integers(0, 200)), min_size=1, max_size=5
    ),
    st.lists(st.integers(2, 200), min_size=1, max_size=4),
)
def test_attention_agrees_on_any_mix_of_lengths(dtype, stretches, segments):
    sequences = tuple((count, count + cached) for count, cached in sorted(stretches))
    shapes = replace(TUNED, sequences=sequences, segments=tuple(segments))
    assert_agrees(shapes, dtype, ("rope_and_store", "paged_attention", "tower_attention"))


@both_dtypes
@pytest.mark.parametrize("awq", [(256, 128, 32), (128, 64, 64), (128, 72, 128)])
def test_the_packed_product_agrees_at_each_group_size(dtype, awq):
    assert_agrees(replace(TUNED, awq=awq), dtype, ("awq_linear",))


@both_dtypes
def test_products_agree_across_blocks_of_tokens_and_of_inputs(dtype):
    shapes = replace(TUNED, width=1104, tower_width=1104, inner=130, sequences=((263, 263),))
    assert_agrees(shapes, dtype, ("linear", "tower_linear", "int8_linear"))


@both_dtypes
def test_work_side_by_side_gives_what_it_gives_in_turn_and_leaves_the_threads_as_they_were(dtype):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        kernels, generator = CpuKernels(), torch.Generator().manual_seed(0)
        weight, *tiles = torch.randn(9, 768, 256, generator=generator).to(dtype)
        matmul, segments = kernels.tower_linear(weight / 16), Segments.of((768,), CPU)

        def layer(x):
            return kernels.tower_attention(*matmul(x).view(768, 3, 4, 64).unbind(1), segments)

        expected = [layer(x) for x in tiles]
        torch.testing.assert_close(kernels.map_parallel(layer, tiles), expected)
        assert kernels.map_parallel(lambda _: torch.get_num_threads(), [1, 2]) == [1, 1]
        with pytest.raises(ZeroDivisionError):
            kernels.map_parallel(lambda n: 1 / n, [0, 1])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("tokens", [1, 7, 70])
def test_a_float32_weight_is_halved_only_where_that_changes_no_bit(tokens):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 70, 300, generator=generator)
    exact = weight.bfloat16().float()
    nearly = exact.clone()
    nearly[-1, -1] = nearly[-1, -1].nextafter(torch.tensor(9.0))
    (look_up, halved), (look_up_whole, whole) = map(CpuKernels().tied_linear, (exact, nearly))
    assert 2 * halved._panels.nbytes == whole._panels.nbytes
    assert halved(x[:tokens])[:, :-1].equal(whole(x[:tokens])[:, :-1])
    assert look_up(torch.arange(70)).equal(exact)
    assert look_up_whole(torch.arange(70)).equal(nearly)


def test_an_outlier_costs_int8_little_in_the_other_channels():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 64, 256, generator=generator)
    x[:, 7], weight[:, 7] = 100, 0  # unmixed, the error would be 0.23
    exact = x @ weight.T
    assert (CpuKernels().int8_linear(weight)(x) - exact).norm() / exact.norm() < 0.08


@both_dtypes
@pytest.mark.parametrize("rise", [-3, 0.15, 3])
def test_scores_that_climb_or_fall_past_the_range_of_exp_are_stable(dtype, rise):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 300, 1, 64, generator=generator)
    q[:, 0, 0], k[:, 0, 0] = 8, rise * torch.arange(300)
    inputs = [*(x.to(dtype) for x in (q, k, v)), Segments.of((300,), CPU)]
    allowed = 1e-3 if dtype == torch.float32 else 3e-2
    expected = Kernels().tower_attention(*inputs)
    attended = CpuKernels().tower_attention(*inputs)
    torch.testing.assert_close(attended, expected, atol=allowed, rtol=0)


def test_the_gated_activation_holds_far_from_zero():
    gate = torch.tensor([-1e9, -200, -88, -20, 0, 20, 200, 1e9]).repeat(2)
    gate_up = torch.cat([gate, torch.ones(16)])[None]
    expected = Kernels().gated_silu(gate_up)
    torch.testing.assert_close(CpuKernels().gated_silu(gate_up), expected, atol=1e-7, rtol=1e-5)


@pytest.mark.skipif(not simd.HAS_AVX512, reason="the other tests here have checked such a chip")
def test_a_chip_without_avx512_or_bfloat16_gets_right_answers():
    script = (
        "import torch; from lensq.kernels.cpu import simd; from tests.kernels import test_cpu\n"
        "test_cpu.assert_agrees(test_cpu.TUNED, torch.bfloat16)\n"
        "test_cpu.assert_agrees(test_cpu.TUNED, torch.float32)\n"
        "print(simd.HAS_BFLOAT16, simd.WIDE)"
    )
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env).split() == [
        b"False",
        b"16",
    ]


@pytest.mark.parametrize(
    "operation", [x for x in OPERATIONS if hasattr(Kernels, x) and not x.endswith("linear")]
)
def test_the_check_notices_one_wrong_element(operation):
    def spoiled(self, *arguments):
        result = getattr(Kernels, operation)(self, *arguments)
        result.view(-1)[-1] += 1
        return result

    wrong = type("Wrong", (Kernels,), {operation: spoiled})()
    with pytest.raises(KernelMismatchError, match=operation):
        check(wrong, Shapes(), CPU, torch.bfloat16)
