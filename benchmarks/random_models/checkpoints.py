"""Write a spec's files, and draw its weights."""

import json
import math
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.random_models.shapes import shapes_of
from benchmarks.random_models.specs import Spec
from lensq.engine.checkpoint import Checkpoint

SHARDS = 2
TABLES = ("embed_tokens", "position_embedding", "pos_embed", "class_embedding", "_GN", "query")


class RandomCheckpoint(Checkpoint):
    """Its small files are in `folder`. Each weight is drawn on `device` when it is read."""

    def __init__(self, folder: Path, spec: Spec, device: str = "cpu") -> None:
        folder.mkdir(exist_ok=True)
        spec.chat.tokenizer().save_pretrained(folder)
        for name, content in [
            ("config", spec.config),
            ("preprocessor_config", spec.image_settings),
            ("processor_config", spec.processor or {}),
            ("generation_config", {"eos_token_id": spec.chat.id(spec.chat.eos)}),
        ]:
            (folder / f"{name}.json").write_text(json.dumps(content))
        super().__init__(str(folder))
        self._spec, self._device = spec, device

    def tensors(self, published_names: bool = True) -> dict[str, Callable[[], Tensor]]:
        shapes = shapes_of(self._spec.config, published_names)
        return {name: partial(self._draw, name, shape) for name, shape in shapes.items()}

    def save(self, published_names: bool = True, folder: Path | None = None) -> str:
        """Write the weights, in shards. Returns the folder, which is then a model."""
        tensors, folder = self.tensors(published_names), folder or self.folder
        places = {name: f"model-{n % SHARDS}.safetensors" for n, name in enumerate(tensors)}
        for shard in set(places.values()):
            own = {name: read().cpu() for name, read in tensors.items() if places[name] == shard}
            save_file(own, folder / shard, {"format": "pt"})
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return str(folder)

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Every layer keeps its input's scale, so a wrong image, position or bias shows."""
        dtype = getattr(torch, self._spec.config["torch_dtype"])
        packed = name.endswith(("qweight", "qzeros"))
        tensor = torch.empty(shape, dtype=torch.int32 if packed else dtype, device=self._device)
        if tensor.is_meta:
            return tensor
        source = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        if packed:
            return tensor.random_(-(2**31), 2**31, generator=source)
        if name.endswith("scales"):  # the difference of two nibbles has a deviation of 6.5
            return tensor.uniform_(0.5, 1.5, generator=source).div_(6.5 * math.sqrt(128 * shape[0]))
        tied = "embed_tokens.weight" in name and self._spec.config["tie_word_embeddings"]
        if (
            any(table in name.removeprefix("model.vision_embed_tokens") for table in TABLES)
            and not tied
        ):
            return tensor.normal_(generator=source)
        if len(shape) > 1:
            return tensor.normal_(std=math.prod(shape[1:]) ** -0.5, generator=source)
        return tensor.normal_(mean=float(name.endswith("weight")), std=0.2, generator=source)
