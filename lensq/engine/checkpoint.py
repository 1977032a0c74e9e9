"""A model's published files, from a folder or the hub. No code in them is ever run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from lensq.engine.request import ModelError
from lensq.kernels.blocks import AWQ_GROUP_SIZES

if TYPE_CHECKING:
    from torch import Tensor

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
SINGLE_FILE = "model.safetensors"
NOT_THE_DECODERS = {"model_type", "auto_map", "_attn_implementation"}
RESTORE_TOKENIZER = (
    "copy tokenizer.json and tokenizer_config.json from the model that this one was made from"
)
AWQ = {
    "quant_method": "awq",
    "version": "gemm",
    "format": "gemm",
    "bits": "4",
    "zero_point": "true",
}


class Checkpoint:
    """Opening one fetches only its small files. The weights come when they are asked for."""

    def __init__(
        self, model: str, revision: str | None = None, max_pixels: int | None = None
    ) -> None:
        """`max_pixels` takes the place of the checkpoint's own limit on an image's area."""
        self.name, self.max_pixels = model, max_pixels
        self._local = Path(model).is_dir()
        self.folder = Path(model)
        if not self._local:
            with self._fetching(), disable_progress_bars():
                found = snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES)
            self.folder = Path(found)
        if not (self.folder / "config.json").is_file():
            if (self.folder / "adapter_config.json").is_file():
                raise ModelError(
                    f"{model} is a LoRA adapter; merge it into its base model with PEFT's "
                    "merge_and_unload, and save the result with its processor"
                )
            raise ModelError(f"{model} is not a model: it has no config.json")

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file of the checkpoint; empty if there is none."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except ValueError as error:
            raise ModelError(f"{path} is damaged: {error}") from error

    @cached_property
    def config(self) -> Any:
        """config.json with its class's defaults filled in."""
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def require(self, part: str, found: object, supported: object) -> None:
        """Refuse a variant of an architecture."""
        if found != supported:
            raise ModelError(f"{self.name} has the {part} {found}; lensq supports {supported}")

    def config_as(self, kind: Any) -> Any:
        """For architectures that transformers lacks: config.json as that of their decoder."""
        stored = self.read("config.json")
        return kind(**{name: x for name, x in stored.items() if name not in NOT_THE_DECODERS})

    @cached_property
    def tokenizer(self) -> Any:
        """Where transformers lacks the architecture, tokenizer.json is taken as it is."""
        known = self.read("config.json").get("model_type") in CONFIG_MAPPING
        try:
            if known:
                return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            return PreTrainedTokenizerFast.from_pretrained(self.folder)
        except Exception as error:  # the tokenizers library raises the base class
            present = (self.folder / "tokenizer.json").is_file()
            cause = (
                f"it is damaged ({_first_line(error)})" if present else "it has no tokenizer.json"
            )
            raise ModelError(
                f"the tokenizer of {self.name} could not be loaded: {cause}; {RESTORE_TOKENIZER}"
            ) from error

    @cached_property
    def awq_group(self) -> int | None:
        """The group size of an AWQ checkpoint. Any other quantisation is refused."""
        if not (stored := self.read("config.json").get("quantization_config")):
            return None
        found = AWQ | {name: str(stored[name]).lower() for name in AWQ if name in stored}
        named = "quant_method" in stored and "llm" not in str(stored.get("backend"))
        if not named or found != AWQ or stored.get("group_size") not in AWQ_GROUP_SIZES:
            shown = (*AWQ, "backend", "group_size")
            described = ", ".join(f"{x} {stored[x]}" for x in shown if x in stored)
            raise ModelError(
                f"{self.name} is quantised with {described}; lensq supports unquantised weights, "
                f"and awq (gemm, 4 bits, zero points, a group size in {AWQ_GROUP_SIZES})"
            )
        return int(stored["group_size"])

    @property
    def stored_dtype(self) -> str | None:
        config = self.read("config.json")
        return config.get("dtype") or config.get("torch_dtype")

    @cached_property
    def image_settings(self) -> dict[str, Any]:
        nested = self.read("processor_config.json").get("image_processor")
        if not (settings := nested or self.read("preprocessor_config.json")):
            raise ModelError(f"{self.name} has no preprocessor_config.json")
        for step in ("do_resize", "do_rescale", "do_normalize"):
            if settings.get(step) is False:
                raise ModelError(f"{self.name} turns {step} off; lensq supports only on")
        return settings

    @cached_property
    def chat_template(self) -> str:
        """The processor's template, which knows about images, or else the tokenizer's."""
        stored = (
            self.read(f"{x}.json").get("chat_template")
            for x in ("processor_config", "chat_template")
        )
        if not (template := next(filter(None, stored), self.tokenizer.chat_template)):
            raise ModelError(f"{self.name} has no chat template; use its instruction-tuned version")
        return str(template)

    @property
    def end_tokens(self) -> set[int]:
        listed = self.read("generation_config.json").get("eos_token_id")
        tokens = listed if isinstance(listed, list) else [listed]
        return {*tokens, self.tokenizer.eos_token_id} - {None}

    def tensors(self) -> dict[str, Callable[[], "Tensor"]]:
        """A file is mapped for one tensor at a time, so its pages do not stay in our memory."""
        tensors: dict[str, Callable[[], Tensor]] = {}
        for path in self.weight_files():
            try:
                names = safe_open(path, "pt").keys()
            except SafetensorError as error:
                raise ModelError(f"{path} is damaged: {error}") from error
            tensors |= {name: partial(_read_tensor, path, name) for name in names}
        return tensors

    def weight_files(self) -> list[Path]:
        index = self.read("model.safetensors.index.json")
        names = sorted(set(index["weight_map"].values())) if index else [SINGLE_FILE]
        if (self.folder / SINGLE_FILE).is_file():  # it wins over a stale index, as in transformers
            names = [SINGLE_FILE]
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
            reason = _first_line(error)
            raise ModelError(
                f"{self.name} is not a folder, and could not be fetched from the hub: {reason}"
            ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _read_tensor(path: Path, name: str) -> "Tensor":
    tensor: Tensor = safe_open(path, "pt").get_tensor(name)
    return tensor
