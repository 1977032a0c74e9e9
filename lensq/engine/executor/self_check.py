"""Check the kernels that a model will use, at its own sizes, on the device that will run them."""

from dataclasses import replace

from lensq.engine.executor.runtime_config import QUANTIZATIONS, RuntimeConfig
from lensq.engine.models.family import Family
from lensq.kernels.check import OPERATIONS, Shapes, check


def check_for(
    family: Family, awq_group: int | None, runtime: RuntimeConfig, lengths: Shapes | None = None
) -> dict[str, float]:
    """Returns each operation's error, or raises `KernelMismatchError`."""
    decoder, tower = family.decoder, family.tower
    attention, mlp = decoder.blocks[0].mixer, decoder.blocks[0].feed_forward
    shapes = replace(
        lengths or Shapes(),
        width=decoder.width,
        inner=mlp.inner,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        tower_width=tower.width,
        tower_heads=tower.heads,
        tower_head_size=tower.head_size,
        awq=(attention.heads * attention.head_size, decoder.width, awq_group or 0),
    )
    used = {"awq_linear": awq_group, "norm_heads": attention.head_norms, "tower_rope": tower.rotary}
    used |= {f"{name}_linear": name == runtime.kernels.quantize for name in QUANTIZATIONS}
    used["tied_linear"] = decoder.tied
    operations = tuple(name for name in OPERATIONS if used.get(name, True))
    return check(runtime.kernels, shapes, runtime.device, runtime.dtype, operations)
