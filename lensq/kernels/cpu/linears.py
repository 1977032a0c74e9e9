"""Weights, packed once for the matmul that will read them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.cpu import awq_matmul, dense_matmul, int16_matmul
from lensq.kernels.cpu.arrays import Scratch, values, words
from lensq.kernels.cpu.compiling import Array
from lensq.kernels.cpu.simd import LANES, WIDE
from lensq.kernels.reference import ACTIVATIONS, MIXED, Activation, Linear

ONEDNN_FUSES: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
}
_TYPICAL_ROWS = 512  # oneDNN chooses a weight's layout for this many tokens


class Packed:
    """What our own matmuls share. Outputs are padded to a multiple of `WIDE`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        scratch: Scratch,
    ) -> None:
        self._scratch = scratch
        self._outputs, spare = len(weight), -len(weight) % WIDE
        self._pack(F.pad(weight, (0, 0, 0, spare)) if spare else weight.contiguous())
        self._bias = np.zeros(self._outputs + spare, np.float32)
        if bias is not None:
            self._bias[: len(bias)] = bias.float().numpy()
        fused = activation in dense_matmul.SIGMOIDS
        self._sigmoid = dense_matmul.SIGMOIDS[activation if fused else None]
        self._after = ACTIVATIONS[activation] if activation and not fused else None

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(self._bias))
        self._multiply(x, values(out))
        if len(self._bias) > self._outputs:
            out = out[:, : self._outputs].contiguous()
        return self._after(out) if self._after else out

    def _pack(self, weight: Tensor) -> None:
        raise NotImplementedError

    def _multiply(self, x: Tensor, out: Array) -> None:
        raise NotImplementedError


class Int16Strips(Packed):
    """The matmul in bfloat16, for inputs that number a multiple of `LANES`.

    A power of two moves each channel's typical size from the weight to the input. So an input
    makes its chunk's unit coarse only if it also makes the sums large.
    """

    def _pack(self, weight: Tensor) -> None:
        sizes = weight.abs().mean(dim=0).float().log2().round().exp2().numpy()
        self._factors = np.where(sizes < int16_matmul.LEAST_UNIT, 0, sizes)
        inverses = np.divide(1, sizes, out=np.zeros_like(sizes), where=self._factors != 0)
        wholes, units, terms = self._to_units(weight, inverses)
        depth = -(-weight.shape[1] // (3 * LANES)) * LANES // 2
        shape = (len(weight) // int16_matmul.COLUMNS, depth, 3, int16_matmul.COLUMNS)
        self._weight = self._scratch.slabs.empty(shape, torch.int32).numpy(), units, terms
        int16_matmul.pack(self._scratch.threads, wholes, self._weight[0])

    def _multiply(self, x: Tensor, out: Array) -> None:
        sums = self._scratch(0, (int16_matmul.MOST_ROWS, int16_matmul.COLUMNS))
        int16_matmul.matmul(
            self._scratch.threads, self._to_units(x, self._factors), self._weight, self._bias,
            *self._sigmoid, sums, out,
        )  # fmt: skip

    def _to_units(self, x: Tensor, factors: Array) -> tuple[Array, Array, Array]:
        shape = (-(-len(factors) // int16_matmul.CHUNK), len(x) + -len(x) % int16_matmul.ROWS)
        wholes = torch.empty((*shape, 3, int16_matmul.THIRD), dtype=torch.int16).numpy()
        units, terms = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
        int16_matmul.to_units(self._scratch.threads, values(x), factors, wholes, units, terms)
        return wholes.view(np.int32), units, terms


class Panels(Packed):
    """The matmul from a weight that can be read back. In bfloat16, inputs are even in number.

    A float32 weight that came from bfloat16 is stored so. That is exact, and half as large.
    """

    def look_up(self, outputs: Tensor) -> Tensor:
        """Those rows of the weight, read back from the panels."""
        panels, lanes = np.divmod(outputs.numpy(), WIDE)
        rows = np.ascontiguousarray(self._panels[panels, :, lanes])
        stored = torch.float32 if rows.dtype == np.float32 else torch.bfloat16
        return torch.from_numpy(rows).view(stored).to(self._dtype)

    def _pack(self, weight: Tensor) -> None:
        self._dtype = weight.dtype
        rows = words(weight)
        if (
            rows.dtype == np.float32
            and not np.bitwise_or.reduce(rows.view(np.uint32), None) % 2**16
        ):
            rows = rows.view(np.uint16)[:, 1::2]
        self._pack_words(rows)

    def _multiply(self, x: Tensor, out: Array) -> None:
        self._multiply_words(words(x), None, out)

    def _pack_words(self, rows: Array) -> None:
        shape = (len(rows) // WIDE, rows.shape[1], WIDE * rows.itemsize)
        self._panels = self._scratch.slabs.empty(shape, torch.uint8).numpy().view(rows.dtype)
        dense_matmul.pack(self._scratch.threads, rows, self._panels)

    def _multiply_words(self, x: Array, scales: tuple[Array, ...] | None, out: Array) -> None:
        sums = self._scratch(0, (dense_matmul.MOST_ROWS, WIDE))
        dense_matmul.matmul(
            self._scratch.threads, x, self._panels, self._bias, *self._sigmoid, scales, sums, out
        )


class Int8Panels(Panels):
    """The matmul of `Kernels.int8_linear`."""

    def _pack(self, weight: Tensor) -> None:
        rounded, scales = self._quantize(weight)
        rounded ^= np.int8(-dense_matmul.ZERO)  # weights are the signed side
        at_zero = dense_matmul.ZERO * rounded.sum(axis=1, dtype=np.int32)
        self._columns = scales, at_zero.astype(np.float32)
        self._pack_words(rounded.view(np.uint32))

    def _multiply(self, x: Tensor, out: Array) -> None:
        rounded, scales = self._quantize(x)
        self._multiply_words(rounded.view(np.uint32), (scales, *self._columns), out)

    def _quantize(self, x: Tensor) -> tuple[Array, Array]:
        if spare := -x.shape[1] % MIXED:
            x = F.pad(x, (0, spare))
        rounded, scales = np.empty(x.shape, np.int8), np.empty(len(x), np.float32)
        mixed = self._scratch(1, x.shape[1:])
        dense_matmul.quantize(min(self._scratch.threads, len(x)), values(x), mixed, scales, rounded)
        return rounded, scales


def onednn_packs(dtype: torch.dtype) -> bool:
    """These operators are private to torch, and not in every build."""
    operators = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(operators, "_linear_pointwise"):
        return False
    return dtype == torch.bfloat16 and bool(operators._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    matmul = torch.ops.mkldnn._linear_pointwise.default
    name, algorithm = ONEDNN_FUSES[activation]
    return lambda x: matmul(x, packed, bias, name, [], algorithm)


def awq_linear(weight: AwqWeight, bias: Tensor | None, scratch: Scratch) -> Linear:
    """Outputs must be a multiple of `WIDE`."""
    outputs = weight.scales.shape[1]
    panels = [
        part.unflatten(1, (outputs // WIDE, -1)).transpose(0, 1).contiguous().numpy()
        for part in (weight.words, weight.zeros, weight.scales.float())
    ]
    added = (torch.zeros(outputs) if bias is None else bias.float()).numpy()

    def matmul(x: Tensor) -> Tensor:
        covered = x.float() if x.dtype == torch.float16 else x
        inputs, out = words(covered), covered.new_empty(len(x), outputs)
        unpacked = scratch(0, (weight.group_size, WIDE), inputs.dtype)
        sums = scratch(1, (len(x), WIDE))
        awq_matmul.matmul(scratch.threads, inputs, *panels, added, unpacked, sums, values(out))
        return out.to(x.dtype)

    return matmul
