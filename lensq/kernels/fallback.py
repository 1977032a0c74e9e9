"""What stands in for a Triton kernel that fails its check.

These are the reference's operations, except where those would take too much memory.
"""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lensq.kernels.reference import ACTIVATIONS, Activation, Kernels, Linear, to_fp8

WAITING = {"rope_and_store", "paged_attention"}  # for the device, so no graph can hold them


class FallbackKernels(Kernels):
    def fp8_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """The weight stays in 8 bits, and is widened for each call."""
        rounded, scales = to_fp8(weight)

        def matmul(x: Tensor) -> Tensor:
            rows, row_scales = to_fp8(x)
            y = F.linear(rows.bfloat16(), rounded.bfloat16()) * row_scales * scales.T
            y = (y if bias is None else y + bias).to(x.dtype)
            return ACTIVATIONS[activation](y) if activation else y

        return matmul

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """PyTorch's fused attention, which never holds all the scores."""
        group = queries.shape[1] // len(keys)
        keys, values = (x.repeat_interleave(group, dim=0)[None] for x in (keys, values))
        queries = queries.transpose(0, 1)[None]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            return F.scaled_dot_product_attention(queries, keys, values, mask)[0].transpose(0, 1)
