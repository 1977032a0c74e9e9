"""transformers with its Pillow backend: the peer in benchmarks, and the oracle in tests."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, Idefics3Processor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.request import ImagePart, Message


class Peer:
    def __init__(self, model: str, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        self._checkpoint, self._dtype, self._device = Checkpoint(model), dtype, device
        # SmolVLM2's own processor is this one plus video, for which it needs torchvision.
        self.processor = Idefics3Processor.from_pretrained(self._checkpoint.folder, backend="pil")
        self.processor.tokenizer.padding_side = "left"

    @cached_property
    def model(self) -> Any:
        self._checkpoint.weight_files()
        loaded = AutoModelForImageTextToText.from_pretrained(
            self._checkpoint.folder, dtype=self._dtype
        )
        return loaded.to(self._device).eval()

    def inputs(self, conversations: list[list[Message]]) -> Any:
        """The processor takes one size, so all images must ask for the same detail."""
        images = [
            [p for m in c for p in m.parts if isinstance(p, ImagePart)] for c in conversations
        ]
        texts = [
            self.processor.tokenizer.apply_chat_template(
                [{"role": m.role, "content": [_content(part) for part in m.parts]} for m in turns],
                chat_template=self._checkpoint.chat_template,
                add_generation_prompt=True,
                tokenize=False,
            )
            for turns in conversations
        ]
        options = {}
        if any(images):
            options["images"] = [[part.image for part in parts] for parts in images]
            if images[0][0].detail == "low":
                options["size"] = self._checkpoint.image_settings["max_image_size"]
        return self.processor(text=texts, padding=True, return_tensors="pt", **options)

    @torch.inference_mode()
    def generate(self, inputs: Any, tokens: int, logits: bool = False) -> Any:
        """Exactly `tokens` greedy tokens, with end tokens treated as any other."""
        return self.model.generate(
            **inputs.to(self._device),
            max_new_tokens=tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=[],
            pad_token_id=self.processor.tokenizer.pad_token_id,
            return_dict_in_generate=True,
            output_logits=logits,
        )

    def logprobs(self, conversation: list[Message], tokens: int) -> Tensor:
        """[tokens, vocabulary], along the greedy answer."""
        logits = self.generate(self.inputs([conversation]), tokens, logits=True).logits
        return torch.cat(logits).float().log_softmax(dim=-1).cpu()


def _content(part: str | ImagePart) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
