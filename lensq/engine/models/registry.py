"""Which family serves which architecture."""

from collections.abc import Callable

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.models.family import Family
from lensq.engine.models.smolvlm import SmolVLM
from lensq.engine.request import ModelError

FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.read("config.json")
    if (model_type := config.get("model_type")) not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {model_type}; "
            f"lensq supports {', '.join(FAMILIES)}"
        )
    if quantisation := config.get("quantization_config"):
        raise ModelError(
            f"{checkpoint.name} is quantised with {quantisation.get('quant_method')}; "
            "lensq supports only unquantised weights"
        )
    return FAMILIES[model_type](checkpoint)
