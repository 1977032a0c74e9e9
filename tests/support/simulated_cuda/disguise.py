"""Make the meta device pass for cuda:0 in Python."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.simulated_cuda.card import CudaError, caller

CUDA, META = torch.device("cuda:0"), torch.device("meta")
CLAIMS = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_meta.__get__: False}


class Disguise(TorchFunctionMode):
    """It also covers the transfers that torch makes without a call to any operator."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in CLAIMS and arguments[0].is_meta:
            return CLAIMS[function]
        if function is torch.device:
            return function(*arguments, **options or {})
        if function is Tensor.pin_memory:
            return _pinned(*arguments)
        if function is Tensor.tolist:
            return self._arrived(arguments[0].cpu()).tolist()
        options = {name: _undisguised(x) for name, x in (options or {}).items()}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == META:
            return function(*arguments, **options | {"device": None}).to(META)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and arguments[0].is_meta:
            tensor, index, *value = arguments
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(x) if isinstance(x, list) else x for x in parts)
            return function(tensor, index, *value)
        return function(*map(_undisguised, arguments), **options)

    def _arrived(self, tensor):
        if any(tensor.untyped_storage() is storage for storage in self._card.downloads):
            raise CudaError(f"a download is read before it has arrived, at {caller()}")
        return tensor


def _undisguised(value):
    return META if isinstance(value, torch.device) and value.type == "cuda" else value


def _pinned(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned
