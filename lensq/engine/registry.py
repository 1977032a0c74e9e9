"""Which family serves which architecture. A family's files are imported when it is asked for."""

from importlib import import_module
from typing import cast

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.base import ImageProcessor
from lensq.engine.request import ModelError

# From `model_type` to a file and its model's class. The file of the same name in `inputs/images/`
# has the family's `Processor`.
FAMILIES = {
    "idefics3": ("smolvlm", "SmolVLM"),
    "llava": ("llava", "Llava"),
    "minicpmv": ("minicpm_v", "MiniCPMV"),
    "phi3_v": ("phi3_vision", "Phi3Vision"),
    "qwen2_5_vl": ("qwen_vl", "Qwen25VL"),
    "qwen2_vl": ("qwen_vl", "Qwen2VL"),
    "qwen3_vl": ("qwen_vl", "Qwen3VL"),
    "smolvlm": ("smolvlm", "SmolVLM"),
}


def image_processor_of(checkpoint: Checkpoint) -> ImageProcessor:
    made = cast(ImageProcessor, instantiate(checkpoint, "lensq.engine.inputs.images", "Processor"))
    if checkpoint.max_pixels and not made.takes_max_pixels:
        raise ModelError(f"{checkpoint.name} has no max_pixels, since it scales to fixed sizes")
    return made


def instantiate(checkpoint: Checkpoint, package: str, name: str | None = None) -> object:
    """The class `name`, or else the model's, from the family's file in `package`."""
    if (model_type := checkpoint.read("config.json").get("model_type")) not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {model_type}; "
            f"lensq supports {', '.join(FAMILIES)}"
        )
    _ = checkpoint.awq_group  # refuses any other quantisation
    file, model = FAMILIES[model_type]
    try:
        return getattr(import_module(f"{package}.{file}"), name or model)(checkpoint)
    except KeyError as error:
        raise ModelError(f"the configs of {checkpoint.name} lack {error}") from error
