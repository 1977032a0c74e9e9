"""Each family's config files, laid out as its publisher lays them out."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.random_models import chats

Json = dict[str, Any]

HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Text(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


class Vision(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int


@dataclass(frozen=True)
class Spec:
    config: Json
    image_settings: Json
    chat: chats.Chat
    processor: Json | None = None


def smolvlm(
    text: Text,
    vision: Vision,
    model_type: str = "smolvlm",
    tile: int = 512,
    patch: int = 16,
    shuffle: int = 4,
    across: int = 4,
    context: int = 8192,
) -> Spec:
    llama = {"model_type": "llama", "head_dim": 64, "rope_theta": 100_000}
    config = {
        "model_type": model_type,
        "text_config": _text(text, context, 1e-5) | llama,
        "vision_config": vision._asdict() | {"image_size": tile, "patch_size": patch},
        "scale_factor": shuffle,
        "image_token_id": chats.SMOLVLM.id("<image>"),
        "pad_token_id": chats.SMOLVLM.id("<|im_end|>"),
    }
    sizes = {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": tile * across}}
    settings = {"image_processor_type": "Idefics3ImageProcessor", **HALF, **sizes}
    processor = {"image_seq_len": (tile // patch // shuffle) ** 2}
    return Spec(config | _stored("bfloat16"), settings, chats.SMOLVLM, processor)


def llava(text: Text, vision: Vision, size: int = 336) -> Spec:
    clip = {"model_type": "clip_vision_model", "image_size": size, "patch_size": 14}
    config = {
        "model_type": "llava",
        "text_config": _text(text, 4096, 1e-5) | {"model_type": "llama"},
        "vision_config": vision._asdict() | clip,
        "image_token_index": chats.LLAVA.id("<image>"),
    }
    sizes = {"size": {"shortest_edge": size}, "crop_size": {"height": size, "width": size}}
    settings = {"image_processor_type": "CLIPImageProcessor", **CLIP, **sizes}
    processor = {"patch_size": 14, "num_additional_image_tokens": 1}
    processor_json: Json = {"vision_feature_select_strategy": "default", **processor}
    return Spec(config | _stored("float16"), settings, chats.LLAVA, processor_json)


def phi(text: Text, tower_width: int, crops: int, switch: int = 4096) -> Spec:
    """The RoPE factors rise evenly over the published ranges."""
    pairs = text.hidden_size // text.num_attention_heads // 2
    short, long = ([1.05 + last * n / pairs for n in range(pairs)] for last in (2, 64))
    config = _text(text, 32 * switch, 1e-5) | {
        "model_type": "phi3_v",
        "original_max_position_embeddings": switch,
        "sliding_window": 32 * switch,
        "rope_theta": 10_000.0,
        "rope_scaling": {"type": "su", "short_factor": short, "long_factor": long},
        "embd_layer": {"hd_transform_order": "sub_glb"},
        "img_processor": {"image_dim_out": tower_width},
        "pad_token_id": chats.PHI.id("<|endoftext|>"),
        "eos_token_id": chats.PHI.id("<|endoftext|>"),
    }
    return Spec(config | _stored("bfloat16"), CLIP | {"num_crops": crops}, chats.PHI)


def minicpm(text: Text, vision: Vision, scale: int = 448, queries: int = 96) -> Spec:
    config = _text(text, 8192, 1e-5) | {
        "model_type": "minicpmv",
        "version": "2.5",
        "rope_theta": 500_000.0,
        "query_num": queries,
        "vision_config": vision._asdict() | {"image_size": 980, "patch_size": 14},
    }
    settings = {"norm_mean": [0.5] * 3, "norm_std": [0.5] * 3, "max_slice_nums": 9}
    return Spec(config | _stored("float16"), settings | {"scale_resolution": scale}, chats.MINICPM)


def qwen2(text: Text, vision: Vision, tied: bool = False, tokens: int = 16384) -> Spec:
    tower = {"embed_dim": vision.hidden_size, "hidden_size": text.hidden_size}
    tower["mlp_ratio"] = vision.intermediate_size // vision.hidden_size
    return _qwen2("qwen2_vl", text, _depth(vision) | tower, tied, tokens)


def qwen25(text: Text, vision: Vision, tied: bool = False, tokens: int = 16384) -> Spec:
    depth = vision.num_hidden_layers
    whole = list(range(7, depth, 8)) or [depth - 1]
    tower = _qwen_tower(text, vision) | {"window_size": 112, "fullatt_block_indexes": whole}
    return _qwen2("qwen2_5_vl", text, tower, tied, tokens)


def qwen3(
    text: Text, vision: Vision, taps: list[int], tied: bool = False, tokens: int = 16384
) -> Spec:
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    decoder = {"head_dim": 128, "rope_theta": 5_000_000, "rope_scaling": rope}
    config = {
        "model_type": "qwen3_vl",
        "text_config": _text(text, 262144, 1e-6) | decoder,
        "vision_config": _qwen_tower(text, vision) | {"deepstack_visual_indexes": taps},
    }
    areas = {"shortest_edge": min(64, tokens // 8) * 32**2, "longest_edge": tokens * 32**2}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "size": areas}
    return Spec(config | _QWEN_IDS | _stored("bfloat16", tied), settings | HALF, chats.QWEN)


def awq(spec: Spec) -> Spec:
    scheme = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
    scheme |= {"group_size": 128, "modules_to_not_convert": ["visual"]}
    return replace(
        spec, config=spec.config | {"quantization_config": scheme, "torch_dtype": "float16"}
    )


def shallow(spec: Spec) -> Spec:
    """The same widths, three layers deep."""
    cuts = {"num_hidden_layers": 3, "depth": 3, "fullatt_block_indexes": [1]}
    cuts["deepstack_visual_indexes"] = [0, 1]

    def cut(config: Json) -> Json:
        return {
            name: cut(x) if isinstance(x, dict) else cuts.get(name, x) for name, x in config.items()
        }

    return replace(spec, config=cut(spec.config))


_QWEN_IDS = {
    "image_token_id": chats.QWEN.id("<|image_pad|>"),
    "video_token_id": chats.QWEN.id("<|video_pad|>"),
    "vision_start_token_id": chats.QWEN.id("<|vision_start|>"),
    "vision_end_token_id": chats.QWEN.id("<|vision_end|>"),
}


def _qwen2(model_type: str, text: Text, tower: Json, tied: bool, tokens: int) -> Spec:
    """The decoder's settings are at the top, and there is a window that is switched off."""
    config = _text(text, 32768 if model_type == "qwen2_vl" else 128000, 1e-6) | {
        "model_type": model_type,
        "vision_config": tower,
        "rope_theta": 1_000_000.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "sliding_window": 4096,
        "use_sliding_window": False,
        "bos_token_id": chats.QWEN.id("<|endoftext|>"),
        "eos_token_id": chats.QWEN.id("<|im_end|>"),
    }
    areas = {"min_pixels": 4 * 28**2, "max_pixels": tokens * 28**2}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", **CLIP, **areas}
    return Spec(config | _QWEN_IDS | _stored("bfloat16", tied), settings, chats.QWEN)


def _qwen_tower(text: Text, vision: Vision) -> Json:
    widths = {"hidden_size": vision.hidden_size, "intermediate_size": vision.intermediate_size}
    return _depth(vision) | widths | {"out_hidden_size": text.hidden_size}


def _depth(vision: Vision) -> Json:
    return {"depth": vision.num_hidden_layers, "num_heads": vision.num_attention_heads}


def _text(text: Text, context: int, eps: float) -> Json:
    return text._asdict() | {"max_position_embeddings": context, "rms_norm_eps": eps}


def _stored(dtype: str, tied: bool = False) -> Json:
    return {"torch_dtype": dtype, "tie_word_embeddings": tied}
