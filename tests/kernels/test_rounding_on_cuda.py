"""On a GPU the reference runs on CUDA too, where dividing by a number is not rounded exactly."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lensq.kernels.check import OPERATIONS, Cases, KernelMismatchError, Shapes, check, tolerance
from lensq.kernels.reference import ACTIVATIONS, FP8_MOST, Kernels

CPU = torch.device("cpu")
QWEN3_VL_4B = Shapes(width=2560, inner=9728)
SEED = 0


class CudaDivision(TorchDispatchMode):
    """CUDA multiplies by the reciprocal where the divisor is a number on the host."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        aten = torch.ops.aten
        products = {aten.div.Tensor: aten.mul.Tensor, aten.div_.Tensor: aten.mul_.Tensor}
        if operation in products and isinstance(arguments[1], int | float):
            return products[operation](arguments[0], 1 / arguments[1])
        return operation(*arguments, **options or {})


class Fp8Kernels(Kernels):
    """What the Triton kernel and cuBLAS compute. NumPy divides exactly, as `tl.div_rn` does."""

    def round_rows(self, x, most=FP8_MOST):
        rows = x.float().numpy()
        scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(most)
        return self.to_e4m3(torch.from_numpy(rows / scales)), torch.from_numpy(scales)

    def to_e4m3(self, x):
        return x.to(torch.float8_e4m3fn).float()

    def fp8_linear(self, weight, bias=None, activation=None):
        columns, column_scales = self.round_rows(weight)

        def matmul(x):
            rows, row_scales = self.round_rows(x)
            y = rows @ columns.T * row_scales * column_scales.T
            y = (y if bias is None else y + bias).to(x.dtype)
            return ACTIVATIONS[activation](y) if activation else y

        return matmul


class Truncates(Fp8Kernels):
    def to_e4m3(self, x):
        return super().to_e4m3((x.view(torch.int32) & -(2**20)).view(torch.float32))


class HasAnotherRange(Fp8Kernels):
    def round_rows(self, x):
        return super().round_rows(x, most=240)


def fp8_error(kernels):
    with CudaDivision():
        return check(kernels, QWEN3_VL_4B, CPU, torch.bfloat16, ("fp8_linear",), SEED)["fp8_linear"]


def test_a_correct_fp8_kernel_passes_with_room_to_spare():
    assert fp8_error(Fp8Kernels()) < tolerance("fp8_linear", torch.bfloat16) / 4


@pytest.mark.parametrize("wrong", [Truncates, HasAnotherRange])
def test_a_wrong_fp8_kernel_is_refused(wrong):
    with pytest.raises(KernelMismatchError, match="fp8_linear is off the reference"):
        fp8_error(wrong())


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_reference_gives_the_same_bits_under_cudas_division(operation):
    run = getattr(Cases(Shapes(), CPU, torch.float32, SEED), operation)()
    with CudaDivision():
        on_cuda = run(Kernels())
    torch.testing.assert_close(on_cuda, run(Kernels()), rtol=0, atol=0)
