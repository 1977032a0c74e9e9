"""A model's published files, from a folder or the hub. No code in them is ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import AutoConfig, AutoTokenizer

from lensq.engine.request import ModelError

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class Checkpoint:
    """Opening one fetches only its small files. The weights come when they are asked for."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self._local = Path(model).is_dir()
        self.folder = Path(model)
        if not self._local:
            with self._fetching(), disable_progress_bars():
                found = snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES)
            self.folder = Path(found)
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{model} is not a model: it has no config.json")

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file of the checkpoint; empty if there is none."""
        path = self.folder / name
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}

    @cached_property
    def config(self) -> Any:
        """config.json with its class's defaults filled in."""
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def image_settings(self) -> dict[str, Any]:
        nested = self.read("processor_config.json").get("image_processor")
        if not (settings := nested or self.read("preprocessor_config.json")):
            raise ModelError(f"{self.name} has no preprocessor_config.json")
        return settings

    @cached_property
    def chat_template(self) -> str:
        """The processor's template, which knows about images, or else the tokenizer's."""
        template = self.read("chat_template.json").get("chat_template")
        if not (template := template or self.tokenizer.chat_template):
            raise ModelError(f"{self.name} has no chat template; use its instruction-tuned version")
        return str(template)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        listed = self.read("generation_config.json").get("eos_token_id")
        tokens = listed if isinstance(listed, list) else [listed]
        return frozenset({*tokens, self.tokenizer.eos_token_id} - {None})

    @property
    def fingerprint(self) -> str:
        """Differs whenever the files may: the hub's commit, or a folder's sizes and times."""
        if not self._local:
            return self.folder.name
        files = sorted(path for path in self.folder.resolve().iterdir() if path.is_file())
        return repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])

    def weight_files(self) -> list[Path]:
        index = self.read("model.safetensors.index.json")
        names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
        for name in names:
            if not self._local and not (self.folder / name).is_file():
                with self._fetching():  # from the commit that the small files came from
                    hf_hub_download(self.name, name, revision=self.folder.name)
            if not (self.folder / name).is_file():
                raise ModelError(f"{self.name} has no {name}; lensq loads only safetensors")
        return [self.folder / name for name in names]

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"{self.name} is not a folder, and could not be fetched from the hub: {reason}"
            ) from error
