"""Strict loading: every tensor is asked for by name and shape, and none may be left over."""

import re
from collections.abc import Callable, Mapping
from copy import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.engine.request import ModelError
from lensq.kernels.awq import AwqWeight
from lensq.kernels.huge_pages import zeros
from lensq.kernels.reference import Activation, Kernels, Linear

Tensors = Mapping[str, Callable[[], Tensor]]  # each is read when it is called
BUFFERS = (".position_ids", ".inv_freq")  # older checkpoints store these, but they are no weights


class Weights:
    """A checkpoint's tensors under a name prefix. Each goes to the device as it is taken."""

    def __init__(
        self,
        tensors: Tensors,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
        awq_group: int | None = None,
    ) -> None:
        if (quantize := kernels.quantize) and awq_group:
            raise ModelError(f"an AWQ checkpoint is quantised already, and cannot take {quantize}")
        eight_bits = {"int8": kernels.int8_linear, "fp8": kernels.fp8_linear}
        self._linear = eight_bits[quantize] if quantize else kernels.linear
        self.kernels, self.device, self.dtype = kernels, device, dtype
        self._awq_group = awq_group
        self._prefix = ""
        self._untaken = {name: read for name, read in tensors.items() if not name.endswith(BUFFERS)}

    def under(self, prefix: str) -> Self:
        inner = copy(self)
        inner._prefix = f"{self._prefix}{prefix}."
        return inner

    def for_tower(self) -> Self:
        """Its matmuls will only ever meet many tokens at a time."""
        inner = copy(self)
        inner._linear = self._linear if self.kernels.quantize else self.kernels.tower_linear
        return inner

    def rename(self, start: str, replacement: str) -> None:
        """Accept another spelling of the names that begin with the pattern `start`."""
        for name in [name for name in self._untaken if re.match(start, name)]:
            self._untaken[re.sub(start, replacement, name, count=1)] = self._untaken.pop(name)

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        read = self._untaken.get(self._prefix + name)
        return tuple(read().shape) if read else ()

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._read(name, *shape).to(self.device, dtype or self.dtype, copy=True)

    def skip(self, start: str) -> None:
        """Account for tensors that checkpoints may hold and the model does not use."""
        for name in [name for name in self._untaken if name.startswith(self._prefix + start)]:
            del self._untaken[name]

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
        padding: tuple[int, int] = (0, 0),
    ) -> Linear:
        """The named layers, which share an input, as one matmul with outputs side by side.

        `padding` adds so many inputs, and outputs of each layer, that count for nothing.
        """
        joined_bias = None
        if bias:
            biases = [self.take(f"{name}.bias", size) for name, size in outputs.items()]
            joined_bias = torch.cat([F.pad(part, (0, padding[1])) for part in biases])
        packed = self._awq_group and self.shape(f"{next(iter(outputs))}.qweight")
        if packed and not activation and not any(padding):
            return self.kernels.awq_linear(self._packed(outputs, inputs), joined_bias)
        sizes = [size + padding[1] for size in outputs.values()]
        weight = zeros((sum(sizes), inputs + padding[0]), self.dtype, self.device)
        for (name, size), part in zip(outputs.items(), weight.split(sizes), strict=True):
            part[:size, :inputs] = self._read(f"{name}.weight", size, inputs)
        return self._linear(weight, joined_bias, activation)

    def finish(self) -> None:
        if self._untaken:
            raise ModelError(
                f"the checkpoint has {len(self._untaken)} tensors that its architecture does not "
                f"use, such as {min(self._untaken)}"
            )

    def _read(self, name: str, *shape: int) -> Tensor:
        name = self._prefix + name
        if name not in self._untaken:
            raise ModelError(f"the checkpoint has no tensor {name}")
        tensor = self._untaken.pop(name)()
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}; its config implies {shape}")
        return tensor

    def _packed(self, outputs: dict[str, int], inputs: int) -> AwqWeight:
        def joined(part: str, rows: int, per_column: int, dtype: torch.dtype) -> Tensor:
            sizes = {f"{name}.{part}": size // per_column for name, size in outputs.items()}
            return torch.cat([self.take(x, rows, n, dtype=dtype) for x, n in sizes.items()], dim=1)

        assert self._awq_group
        groups = inputs // self._awq_group
        return AwqWeight(
            words=joined("qweight", inputs, 8, torch.int32),
            zeros=joined("qzeros", groups, 8, torch.int32),
            scales=joined("scales", groups, 1, torch.float16),
        )
