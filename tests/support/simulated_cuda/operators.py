"""CUDA's rules for torch's operators: where operands must be, what waits, and what takes memory."""

from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_cuda.card import TOKEN, Allocation, CudaError, caller
from tests.support.simulated_cuda.disguise import META

aten = torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
# What a read gives. With these, every check at start passes.
READS = {aten._local_scalar_dense.default: 0, aten.equal.default: True}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
ATTENTION = aten.scaled_dot_product_attention.default


class Operators(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        tensors = _tensors_in([*arguments, *options.values()])
        targets = [x for x in (*arguments, *options.values()) if isinstance(x, torch.device)]
        if not (META in targets or any(x.is_meta for x in tensors)):
            return operator(*arguments, **options)
        if operator is not ATTENTION and _is_composite(operator):
            with self:  # by its C++ kernel, since torch's Python versions take more memory
                return operator._op_dk(COMPOSITE, *arguments, **options)
        if operator.is_view or operator is aten._unsafe_view.default:
            return operator(*arguments, **options)
        if operator in READS:
            self._card.wait("reading a value")
            return READS[operator]
        if operator is aten._to_copy.default and options.get("device", META).type == "cpu":
            return self._download(*arguments, **options)
        self._check_operands(operator, arguments, options, [x for x in tensors if _on_host(x)])
        if "empty" not in operator.__name__:
            self._card.launches.append(operator.__name__)
        result = _result_of(operator, arguments, options)
        for storage in (x.untyped_storage() for x in _tensors_in([result])):
            if not hasattr(storage, "allocation"):
                storage.allocation = Allocation(self._card, storage.nbytes())
        return result

    def _check_operands(self, operator, arguments, options, on_host):
        if operator in INDEXING and arguments[0].is_meta:
            indices = _tensors_in(arguments[1])
            if any(x.dtype == torch.bool or _on_host(x) for x in indices):
                self._card.wait("a mask or a host tensor as an index")
            on_host = [x for x in on_host if all(x is not index for index in indices)]
        elif torch.Tag.dynamic_output_shape in operator.tags:
            self._card.wait("a shape that depends on values")
        if on_host and operator in (aten._to_copy.default, aten.copy_.default):
            self._card.forbid_in_capture("an upload")
            queued = options.get("non_blocking") or arguments[2:] == (True,)
            if not (queued and hasattr(on_host[0].untyped_storage(), "pinned")):
                self._card.wait("a copy that is blocking or not pinned")
        elif on_host:
            raise CudaError(f"{operator} has tensors on two devices, at {caller()}")

    def _download(self, tensor, dtype=None, non_blocking=False, **_):
        copy = torch.zeros(tensor.shape, dtype=dtype or tensor.dtype)
        self._card.launches.append("download")
        if non_blocking:
            self._card.downloads.append(copy.untyped_storage())
            copy += 0 if copy.is_floating_point() else TOKEN
        else:
            self._card.wait("a blocking download")
        return copy


_layouts = {}


def _result_of(operator, arguments, options):
    """Most meta kernels are slow Python, so each runs once for operands of one layout."""
    key = operator, _layout_of(arguments), _layout_of([*options.items()])
    if key not in _layouts:
        result = _run(operator, arguments, options)
        _layouts[key] = None if operator._schema.is_mutable else _layout_of(result)
        return result
    return arguments[0] if _layouts[key] is None else _empty(_layouts[key])


def _run(operator, arguments, options):
    if operator is ATTENTION:  # fused, so it holds no scores
        return torch.empty_like(arguments[0])
    if operator in INDEXING:  # a mask selects everything
        with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):
            return operator(*arguments, **options)
    return operator(*arguments, **options)


def _layout_of(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_layout_of, value))
    return type(value), value


def _empty(layout):
    if not isinstance(layout[0], torch.Size):
        return tuple(map(_empty, layout))
    shape, stride, dtype = layout
    return torch.empty_strided(shape, stride, dtype=dtype, device=META)


def _tensors_in(values):
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


def _on_host(tensor):
    """A scalar on the host may go with tensors anywhere."""
    return not tensor.is_meta and tensor.dim() > 0


@cache
def _is_composite(operator):
    return operator.has_kernel_for_dispatch_key(COMPOSITE)
