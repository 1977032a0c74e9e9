"""The tensors that a checkpoint of a given config holds, worked out by transformers' classes."""

import re
from copy import deepcopy
from typing import Any

import torch
import transformers

from benchmarks.random_models.specs import Json

Shapes = dict[str, tuple[int, ...]]

_QWEN2 = {r"model\.visual\.": "visual.", r"model\.language_model\.": "model."}
ON_DISK = {  # where names on disk differ from those in memory
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "llava": {
        r"model\.language_model\.": "language_model.model.",
        r"lm_head\.": "language_model.lm_head.",
        r"model\.vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
        r"model\.multi": "multi",
    },
}


def shapes_of(config: Json, published_names: bool = True) -> Shapes:
    kind = config["model_type"]
    with torch.device("meta"):
        parts, extras = PARTS.get(kind, _native)(config)
    shapes = extras | {
        prefix + name.removeprefix("vision_model." * bool(prefix)): tuple(tensor.shape)
        for prefix, part in parts.items()
        for name, tensor in part.state_dict().items()
    }
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    for start, replacement in ON_DISK.get(kind, {}).items() if published_names else ():
        shapes = {re.sub(f"^{start}", replacement, name): shape for name, shape in shapes.items()}
    return (
        _packed(shapes, config["quantization_config"]["group_size"])
        if "quantization_config" in config
        else shapes
    )


def phi_parts(config: Json, tower: tuple[int, int] | None = None) -> tuple[dict[str, Any], Shapes]:
    """transformers' modules by name prefix, and the other tensors. `tower` is inner and layers."""
    width, out = config["img_processor"]["image_dim_out"], config["hidden_size"]
    inner, layers = tower or (4 * width, 24 if width == 1024 else 3)
    clip = transformers.CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        image_size=336,
        patch_size=14,
    )
    linear, own = torch.nn.Linear, "model.vision_embed_tokens."
    parts = {
        "": transformers.Phi3ForCausalLM(transformers.Phi3Config(**_settings(config))),
        f"{own}img_processor.vision_model.": transformers.CLIPVisionModel(clip),
        f"{own}img_projection.": torch.nn.Sequential(
            linear(4 * width, out), torch.nn.GELU(), linear(out, out)
        ),
    }
    return parts, {f"{own}sub_GN": (1, 1, 1, 4 * width), f"{own}glb_GN": (1, 1, 4 * width)}


def minicpm_parts(config: Json) -> tuple[dict[str, Any], Shapes]:
    from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

    vision, width = (
        transformers.Idefics2VisionConfig(**config["vision_config"]),
        config["hidden_size"],
    )
    parts = {
        "llm.": transformers.LlamaForCausalLM(transformers.LlamaConfig(**_settings(config))),
        "vpm.": Idefics2VisionTransformer(vision),
        "resampler.kv_proj.": torch.nn.Linear(vision.hidden_size, width, bias=False),
        "resampler.attn.": torch.nn.MultiheadAttention(width, width // 128),
        **{f"resampler.ln_{x}.": torch.nn.LayerNorm(width, 1e-6) for x in ("q", "kv", "post")},
    }
    return parts, {
        "resampler.query": (config["query_num"], width),
        "resampler.proj": (width, width),
    }


PARTS: dict[str, Any] = {"phi3_v": phi_parts, "minicpmv": minicpm_parts}


def _native(config: Json) -> tuple[dict[str, Any], Shapes]:
    parsed = transformers.AutoConfig.for_model(config["model_type"], **_settings(config))
    return {"": transformers.AutoModelForImageTextToText.from_config(parsed)}, {}


def _settings(config: Json) -> Json:
    unwanted = ("model_type", "quantization_config", "torch_dtype", "_attn_implementation")
    return {name: deepcopy(x) for name, x in config.items() if name not in unwanted}


def _packed(shapes: Shapes, group: int) -> Shapes:
    """AWQ packs the decoder's products, and nothing else."""
    packed: Shapes = {}
    for name, shape in shapes.items():
        if layer := re.fullmatch(r"(model\..*layers\..*_proj)\.weight", name):
            outputs, inputs = shape
            packed[f"{layer[1]}.qweight"] = (inputs, outputs // 8)
            packed[f"{layer[1]}.qzeros"] = (inputs // group, outputs // 8)
            packed[f"{layer[1]}.scales"] = (inputs // group, outputs)
        else:
            packed[name] = shape
    return packed
