"""Copies between host and device that never make the host wait for the device's queue."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list, an array or a host tensor. On a CPU the result may share its memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Download:
    """Tensors on their way to the host. Work that is queued later does not delay them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._copies = {name: x.to("cpu", non_blocking=True) for name, x in tensors.items()}
        self._arrived = None
        if any(x.is_cuda for x in tensors.values()):
            self._arrived = torch.cuda.current_stream().record_event()

    def wait(self) -> dict[str, list[Any]]:
        if self._arrived:
            self._arrived.synchronize()
        return {name: x.tolist() for name, x in self._copies.items()}
