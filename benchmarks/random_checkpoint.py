"""SmolVLM checkpoints with random weights, in the published format and made with no network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

CONTROLS = ["<|im_start|>", "<|im_end|>", "<end_of_utterance>", "<image>", "<global-img>"]
CONTROLS += ["<fake_token_around_image>"]
CONTROLS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
CORPUS = ["User: Describe this image in detail.\n\n", "Assistant: What is in the picture?"]
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{{ ' ' if turn.content[0].type == 'text' }}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{{ eos_token + '\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Size:
    tower: tuple[int, int, int, int]  # width, inner, layers, heads
    decoder: tuple[int, int, int, int, int]  # width, inner, layers, heads, KV heads
    tile: int = 512
    patch: int = 16
    shuffle: int = 4
    tiles_across: int = 4
    vocabulary: int = 49280
    context: int = 8192
    model_type: str = "idefics3"


TINY = Size(
    tower=(128, 192, 2, 2),
    decoder=(96, 160, 2, 4, 2),
    tile=96,
    patch=8,
    shuffle=2,
    tiles_across=3,
    vocabulary=400,
    context=2048,
)
SIZES = {
    "tiny": TINY,
    "256M": Size(tower=(768, 3072, 12, 12), decoder=(576, 1536, 30, 9, 3)),
    "500M": Size((768, 3072, 12, 12), (960, 2560, 32, 15, 5), model_type="smolvlm"),
    "2.2B": Size((1152, 4304, 27, 16), (2048, 8192, 24, 32, 32), tile=384, patch=14, shuffle=3),
}


def save_random_checkpoint(folder: Path, size: Size) -> Path:
    tokenizer = _tokenizer()
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(_config(size, tokenizer), dtype=torch.bfloat16)
    _randomise(model)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    settings = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "max_image_size": {"longest_edge": size.tile},
        "size": {"longest_edge": size.tile * size.tiles_across},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    rows = (size.tile // size.patch // size.shuffle) ** 2
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": rows}))
    return folder


@torch.no_grad()
def _randomise(model: torch.nn.Module) -> None:
    """Every layer keeps its input's scale, so a wrong image, position or bias moves the output."""
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "position_embedding" in name:
            weight.normal_()
        elif weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.normal_(mean=float(name.endswith("weight")), std=0.2)


def _tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=CONTROLS[0],
        pad_token=CONTROLS[1],
        eos_token=CONTROLS[2],
        chat_template=TEMPLATE,
    )


def _config(size: Size, tokenizer: PreTrainedTokenizerFast) -> Any:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    tower = dict(zip(names, size.tower, strict=True), image_size=size.tile, patch_size=size.patch)
    decoder = dict(
        zip((*names, "num_key_value_heads"), size.decoder, strict=True),
        model_type="llama",
        head_dim=64,
        vocab_size=size.vocabulary,
        max_position_embeddings=size.context,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000},
    )
    return AutoConfig.for_model(
        size.model_type,
        vision_config=tower,
        text_config=decoder,
        scale_factor=size.shuffle,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
