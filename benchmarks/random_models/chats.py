"""Each family's control tokens and turn format, over a small tokenizer of its kind."""

import json
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

CORPUS = [
    "User: Describe this image in detail.\n\n",
    "Assistant: What is in the picture?",
    "USER: ASSISTANT: system\nuser\nassistant\nYou are a helpful assistant.",
]


@dataclass(frozen=True)
class Chat:
    controls: tuple[str, ...]  # a token's id is its index here
    template: str
    bos: str | None
    eos: str
    pad: str
    sentencepiece: bool = False  # Llama 2's kind, which adds the start token itself

    def id(self, token: str) -> int:
        return self.controls.index(token)

    def tokenizer(self) -> PreTrainedTokenizerFast:
        # Phi's prompt to answer swallows the white space after it.
        controls = [
            AddedToken(x, special=True, normalized=False, rstrip=x == "<|assistant|>")
            for x in self.controls
        ]
        built = (_sentencepiece if self.sentencepiece else _byte_level)(controls)
        names = {"bos_token": self.bos, "eos_token": self.eos, "pad_token": self.pad}
        return PreTrainedTokenizerFast(tokenizer_object=built, chat_template=self.template, **names)


def _byte_level(controls: list[AddedToken]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(special_tokens=controls, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def _sentencepiece(controls: list[AddedToken]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    words = [word for line in CORPUS for word in line.split()]
    tokenizer.train_from_iterator(words, BpeTrainer(special_tokens=controls, show_progress=False))
    stored = json.loads(tokenizer.to_str())
    first = len(stored["model"]["vocab"])
    stored["model"]["vocab"] |= {f"<0x{byte:02X}>": first + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(stored))


def _turns(turn: str, prompt: str, start: str = "") -> str:
    return f"{start}{{% for turn in messages %}}{turn}{{% endfor %}}{{{{ {prompt!r} }}}}"


def _parts(image: str) -> str:
    part = f"{{{{ x.text if x.type == 'text' else {image!r} }}}}"
    return f"{{% for x in turn.content %}}{part}{{% endfor %}}"


_TILES = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
SMOLVLM = Chat(
    (
        "<|im_start|>",
        "<|im_end|>",
        "<end_of_utterance>",
        "<image>",
        "<global-img>",
        "<fake_token_around_image>",
        *_TILES,
    ),
    _turns(
        "{{ turn.role | capitalize }}:{{ ' ' if turn.content[0].type == 'text' }}"
        + _parts("<image>")
        + "<end_of_utterance>{{ '\n' }}",
        prompt="Assistant:",
        start="<|im_start|>",
    ),
    bos="<|im_start|>",
    eos="<end_of_utterance>",
    pad="<|im_end|>",
)
LLAVA = Chat(
    ("<s>", "</s>", "<image>", "<pad>"),
    _turns(
        "{{ turn.role | upper ~ ': ' if turn.role != 'system' }}"
        "{{ '<image>\n' * turn.content | rejectattr('text', 'defined') | list | length }}"
        "{% for x in turn.content if x.type == 'text' %}"
        "{% generation %}{{ x.text ~ ' ' }}{% endgeneration %}{% endfor %}",
        prompt="ASSISTANT:",
    ),
    bos="<s>",
    eos="</s>",
    pad="<pad>",
    sentencepiece=True,
)
PHI = Chat(
    ("<s>", "<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|image|>"),
    _turns("{{ '<|%s|>\n%s<|end|>\n' % (turn.role, turn.content) }}", prompt="<|assistant|>\n"),
    bos="<s>",
    eos="<|endoftext|>",
    pad="<|endoftext|>",
    sentencepiece=True,
)
MINICPM = Chat(
    (
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
        "<unk>",
        "<image>",
        "</image>",
        "<slice>",
        "</slice>",
    ),
    _turns(
        "<|start_header_id|>{{ turn.role }}<|end_header_id|>"
        "{{ '\n\n' ~ turn.content | trim }}<|eot_id|>",
        prompt="<|start_header_id|>assistant<|end_header_id|>\n\n",
        start="<|begin_of_text|>",
    ),
    bos="<|begin_of_text|>",
    eos="<|end_of_text|>",
    pad="!",
)
QWEN = Chat(
    (
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ),
    _turns(
        "<|im_start|>{{ turn.role ~ '\n' }}"
        + _parts("<|vision_start|><|image_pad|><|vision_end|>")
        + "<|im_end|>{{ '\n' }}",
        prompt="<|im_start|>assistant\n",
    ),
    bos=None,
    eos="<|im_end|>",
    pad="<|endoftext|>",
)
