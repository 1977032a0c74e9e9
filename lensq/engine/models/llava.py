"""LLaVA-1.5: the middle of the image as one CLIP tile."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.resizing import resize
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.vision.towers import ClipTower
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Crop, Encoder, Family, ProcessedImage, blank, require_ratio
from lensq.engine.request import ImagePart, ModelError

MAX_RATIO = 200  # the whole image is scaled before it is cropped, which for a strip takes gigabytes


class Llava(Family):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, settings = checkpoint.config, checkpoint.image_settings
        self._size: int = config.vision_config.image_size
        size = settings["size"]
        for part, found, supported in [
            ("tower", config.vision_config.model_type, "clip_vision_model"),
            ("decoder", config.text_config.model_type, "llama"),
            ("projector", config.projector_hidden_act, "gelu"),
            ("features", config.vision_feature_select_strategy, "default"),
            ("feature layer", config.vision_feature_layer, -2),
            ("image size", size["shortest_edge"] if isinstance(size, dict) else size, self._size),
            ("centre crop", settings.get("do_center_crop", True), True),
            ("padding", bool(settings.get("do_pad")), False),
        ]:
            if found != supported:
                raise ModelError(
                    f"{checkpoint.name} has the {part} {found}; lensq supports {supported}"
                )
        self.decoder = DecoderConfig.of(config.text_config, config.tie_word_embeddings)
        self.tower = TowerConfig.of(config.vision_config)
        self._resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        self._mean, self._std = settings["image_mean"], settings["image_std"]

    def preprocess(self, part: ImagePart) -> ProcessedImage:
        require_ratio(part.image, MAX_RATIO)
        size, short = self._size, min(part.image.size)
        width, height = (int(size * side / short) for side in part.image.size)
        left, top = (width - size) // 2, (height - size) // 2
        scaled = resize(part.image, (width, height), self._resample)
        pixels = np.array(scaled.crop((left, top, left + size, top + size)))
        return ProcessedImage(self.placeholder, [Crop(pixels, self.tower.side**2)])

    def largest_crop(self) -> Crop:
        return Crop(blank(self._size, self._size), self.tower.side**2)

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]:
        # Fine-tunes may be saved under the names that transformers uses in memory. Its versions
        # 5.4 and 5.5 save a mix of those and the published ones.
        weights.rename(r"model\.language_model\.(model\.)?", "language_model.model.")
        weights.rename(r"lm_head\.", "language_model.lm_head.")
        weights.rename(r"model\.", "")
        weights.rename(r"vision_tower\.vision_model\.", "vision_tower.")
        normalise, width = Normaliser(weights, self._mean, self._std), self.decoder.width
        tower = ClipTower(self.tower, weights.under("vision_tower"))
        projector, language = (
            weights.under("multi_modal_projector"),
            weights.under("language_model"),
        )
        first = projector.linear({"linear_1": width}, self.tower.width, True, "gelu")
        second = projector.linear({"linear_2": width}, width, True)

        def encode(crops: list[Tensor]) -> list[Tensor]:
            features = tower(normalise(torch.stack(crops))).flatten(0, 2).contiguous()
            return list(second(first(features)).chunk(len(crops)))

        return encode, Decoder(self.decoder, language.under("model"), language)
