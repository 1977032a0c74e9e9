"""The dense feed-forward of a decoder block."""

from dataclasses import dataclass

from lensq.engine.layers.weights import Weights
from lensq.kernels.reference import Linear


@dataclass(frozen=True)
class MlpConfig:
    inner: int
    stored_joined: bool = False  # as gate_up_proj

    def load(self, weights: Weights, width: int) -> Linear:
        own, gated_silu = weights.under("mlp"), weights.kernels.gated_silu
        apart = {"gate_proj": self.inner, "up_proj": self.inner}
        gate_up = own.linear(
            {"gate_up_proj": 2 * self.inner} if self.stored_joined else apart, width
        )
        down = own.linear({"down_proj": width}, self.inner)
        return lambda x: down(gated_silu(gate_up(x)))
