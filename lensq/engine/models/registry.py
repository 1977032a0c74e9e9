"""Which family serves which architecture."""

from collections.abc import Callable

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.models.family import Family
from lensq.engine.models.llava import Llava
from lensq.engine.models.minicpm_v import MiniCPMV
from lensq.engine.models.phi3_vision import Phi3Vision
from lensq.engine.models.qwen_vl import Qwen2VL, Qwen3VL, Qwen25VL
from lensq.engine.models.smolvlm import SmolVLM
from lensq.engine.request import ModelError

FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "idefics3": SmolVLM,
    "llava": Llava,
    "minicpmv": MiniCPMV,
    "phi3_v": Phi3Vision,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "qwen3_vl": Qwen3VL,
    "smolvlm": SmolVLM,
}


def family_of(checkpoint: Checkpoint) -> Family:
    if (model_type := checkpoint.read("config.json").get("model_type")) not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {model_type}; "
            f"lensq supports {', '.join(FAMILIES)}"
        )
    _ = checkpoint.awq_group  # refuses any other quantisation
    try:
        family = FAMILIES[model_type](checkpoint)
    except KeyError as error:
        raise ModelError(f"the configs of {checkpoint.name} lack {error}") from error
    if checkpoint.max_pixels and not family.takes_max_pixels:
        raise ModelError(f"{checkpoint.name} has no max_pixels, since it scales to fixed sizes")
    return family
