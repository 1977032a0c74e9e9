"""Strict loading: every tensor is asked for by name and shape, and none may be left over."""

from copy import copy
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lensq.engine.request import ModelError
from lensq.kernels.reference import Activation, Kernels, Linear


class Weights:
    """A checkpoint's tensors under a name prefix. Each goes to the device as it is taken."""

    def __init__(
        self, files: list[Path], kernels: Kernels, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.kernels, self.device, self.dtype = kernels, device, dtype
        self._prefix = ""
        self._untaken: dict[str, Path] = {}
        for path in files:
            try:
                self._untaken |= dict.fromkeys(safe_open(path, "pt").keys(), path)
            except SafetensorError as error:
                raise ModelError(f"{path} is damaged: {error}") from error

    def under(self, prefix: str) -> Self:
        inner = copy(self)
        inner._prefix = f"{self._prefix}{prefix}."
        return inner

    def take(self, name: str, *shape: int) -> Tensor:
        name = self._prefix + name
        if name not in self._untaken:
            raise ModelError(f"the checkpoint has no tensor {name}")
        # The file is mapped for one tensor at a time, so its pages do not stay in our memory.
        tensor: Tensor = safe_open(self._untaken.pop(name), "pt").get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}; its config implies {shape}")
        return tensor.to(self.device, self.dtype, copy=True)

    def skip(self, name: str) -> None:
        """Account for a tensor that some checkpoints hold and the model does not use."""
        self._untaken.pop(self._prefix + name, None)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> Linear:
        """The named layers, which share an input, as one product with outputs side by side."""
        weights = [self.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return self.kernels.linear(
            torch.cat(weights), torch.cat(biases) if bias else None, activation
        )

    def finish(self) -> None:
        if self._untaken:
            raise ModelError(
                f"the checkpoint has {len(self._untaken)} tensors that its architecture does not "
                f"use, such as {min(self._untaken)}"
            )
