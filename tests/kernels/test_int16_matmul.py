"""The tower's product in whole numbers, held to the exact product of the same bfloat16 values."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lensq.kernels.cpu import simd
from lensq.kernels.cpu.backend import CpuKernels

pytestmark = pytest.mark.skipif(
    not simd.HAS_BFLOAT16 or simd.HAS_TILES, reason="other chips multiply through oneDNN"
)


def matmul(x, weight):
    return CpuKernels().tower_linear(weight.bfloat16())(x.bfloat16())


def assert_as_good_as_rounding(x, weight):
    """Each row is within 1.25 times the error that rounding the exact sums to bfloat16 leaves."""
    exact = x.bfloat16().double() @ weight.bfloat16().double().T
    least = torch.maximum((exact.bfloat16() - exact).norm(dim=1), exact.norm(dim=1) * 1.6e-3)
    assert ((matmul(x, weight) - exact).norm(dim=1) <= 1.25 * least).all()


def draw(rows, inputs, outputs=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(n, inputs, generator=generator) for n in (rows, outputs)]


@settings(max_examples=60)
@given(st.integers(1, 300), st.integers(1, 80), st.integers(60, 200), st.integers(-30, 30))
def test_any_shape_and_size_of_values(rows, vectors, outputs, power):
    x, weight = draw(rows, 16 * vectors, outputs, seed=rows)
    assert_as_good_as_rounding(x * 2.0**power, weight * 0.03)


@pytest.mark.parametrize("outlier", [30, 1e3, 1e5])
@pytest.mark.parametrize("its_weights", [0, 1e-5, 1e-3, 1, 100])
def test_an_outlier_drowns_nothing_that_counts(outlier, its_weights):
    x, weight = draw(16, 768)
    x[::2, 7], weight[:, 7] = outlier, its_weights * weight[:, 7]
    assert_as_good_as_rounding(x, weight)


@pytest.mark.parametrize("filled", [1, 2, 7, 8, 9, 128, 384, 768])
def test_the_largest_sums_do_not_overflow(filled):
    sizes = torch.from_numpy(np.r_[1:2:64j, -1:-2:64j]).float()[:, None]
    rows = torch.zeros(128, 768)
    rows[:, torch.arange(768).view(6, 128).T.flatten()[:filled]] = sizes
    assert_as_good_as_rounding(rows, rows)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_row_is_the_same_alone_and_beside_one_that_is_not_a_number(fault):
    x, weight = draw(20, 1104)
    x[3, 500], x[4] = fault, 0
    together = matmul(x, weight)
    assert together[3].isnan().all()
    assert not together[4].any()
    assert together[5].equal(matmul(x[5:6], weight)[0])
