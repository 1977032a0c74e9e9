"""What each tiny model should answer, worked out without any of lensq's model code.

transformers has no class for Phi-3-vision or MiniCPM-V, so its decoders and towers are joined here
as the publishers describe, one image at a time and with no KV cache.
"""

import json
import math
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from benchmarks.peer import Peer
from benchmarks.random_models.shapes import minicpm_parts, phi_parts


@cache
def oracle(model):
    folder = Path(model)
    config = json.loads((folder / "config.json").read_text()) if folder.is_dir() else {}
    if "quantization_config" in config:
        return Peer(unpacked_copy(folder, config))
    return {"phi3_v": Phi, "minicpmv": MiniCPM}.get(config.get("model_type"), Peer)(model)


def tensors_in(folder):
    return {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}


def unpacked_copy(folder, config):
    def columns(words):
        nibbles = words.numpy().view(np.uint8)[..., None] >> np.array([0, 4]) & 15
        by_place = nibbles.reshape(len(words), -1, 8)  # these hold columns 0, 2, 4, 6, 1, 3, 5, 7
        return torch.tensor(by_place[..., np.argsort([0, 2, 4, 6, 1, 3, 5, 7])]).flatten(1)

    tensors, group = tensors_in(folder), config.pop("quantization_config")["group_size"]
    for layer in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        words, zeros, scales = (tensors.pop(layer + x) for x in ("qweight", "qzeros", "scales"))
        steps = columns(words) - columns(zeros).repeat_interleave(group, 0)
        tensors[f"{layer}weight"] = (
            steps * scales.float().repeat_interleave(group, 0)
        ).T.contiguous()
    copy = shutil.copytree(folder, f"{folder}-unpacked", ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, f"{copy}/model.safetensors", {"format": "pt"})
    Path(copy, "config.json").write_text(json.dumps(config))
    return copy


class Joined:
    def __init__(self, model):
        folder = Path(model)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.image_token_id = self.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.settings = json.loads((folder / "preprocessor_config.json").read_text())
        self.tensors = {name: x.float() for name, x in tensors_in(folder).items()}
        self.parts = self.build(json.loads((folder / "config.json").read_text()))
        for prefix, part in self.parts.items():
            names = {
                name: prefix + name.removeprefix("vision_model.") for name in part.state_dict()
            }
            part.load_state_dict({name: self.tensors[stored] for name, stored in names.items()})
            part.eval()

    def render(self, conversation, write_image):
        turns = [
            {
                "role": x.role,
                "content": "\n".join(p if isinstance(p, str) else write_image(p) for p in x.parts),
            }
            for x in conversation
        ]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    @torch.inference_mode()
    def logprobs(self, conversation, tokens):
        language, ids = next(iter(self.parts.values())), torch.tensor(self.prompt(conversation))
        embed, steps = language.get_input_embeddings(), []
        x = embed(ids)
        if images := [p for turn in conversation for p in turn.parts if not isinstance(p, str)]:
            x[ids == self.image_token_id] = torch.cat([self.encode(part) for part in images])
        for _ in range(tokens):
            logits = language(inputs_embeds=x[None], use_cache=False, logits_to_keep=1).logits
            steps.append(logits[0, -1].log_softmax(-1))
            x = torch.cat([x, embed(steps[-1].argmax()[None])])
        return torch.stack(steps)


def normalised(image, mean, std):
    return torch.tensor((np.asarray(image) / 255 - mean) / std, dtype=torch.float32).permute(
        2, 0, 1
    )


class Phi(Joined):
    placeholder, own = "<|image|>", "model.vision_embed_tokens."

    def build(self, config):
        inners = [len(x) for name, x in self.tensors.items() if name.endswith("fc1.bias")]
        return phi_parts(config, (inners[0], len(inners)))[0]

    def canvas(self, part):
        crops = 1 if part.detail == "low" else self.settings["num_crops"]
        turned = part.image.width < part.image.height
        image = part.image.transpose(Image.Transpose.TRANSPOSE) if turned else part.image
        ratio = image.width / image.height
        scale = max(s for s in range(1, crops + 1) if s * math.ceil(s / ratio) <= crops)
        image = image.resize((336 * scale, int(336 * scale / ratio)), Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", (image.width, math.ceil(image.height / 336) * 336), "white")
        canvas.paste(image, (0, (canvas.height - image.height) // 2))
        return canvas.transpose(Image.Transpose.TRANSPOSE) if turned else canvas

    def prompt(self, conversation):
        counts = []

        def write_image(part):
            columns, rows = (side // 336 for side in self.canvas(part).size)
            counts.append(144 * rows * columns + 12 * rows + 157)
            return f"<|image_{len(counts)}|>"

        pieces = re.split(r"<\|image_\d+\|>", self.render(conversation, write_image))
        ids = self.tokenizer.encode(pieces[0])
        for count, piece in zip(counts, pieces[1:], strict=True):
            ids += [self.image_token_id] * count + self.tokenizer.encode(piece)
        return ids

    def encode(self, part):
        pixels = normalised(
            self.canvas(part), self.settings["image_mean"], self.settings["image_std"]
        )
        overview = F.interpolate(pixels[None], (336, 336), mode="bicubic")[0]
        lines = self.lines(pixels), self.tensors[f"{self.own}glb_GN"][0], self.lines(overview)
        return self.parts[f"{self.own}img_projection."](torch.cat(lines))

    def lines(self, pixels):
        def features(tile):
            tower = self.parts[f"{self.own}img_processor.vision_model."]
            x = (
                tower(tile[None], output_hidden_states=True)
                .hidden_states[-2][0, 1:]
                .view(24, 24, -1)
            )
            return torch.cat([x[::2, ::2], x[::2, 1::2], x[1::2, ::2], x[1::2, 1::2]], dim=-1)

        bands = [
            torch.cat([features(x) for x in band.split(336, 2)], 1) for band in pixels.split(336, 1)
        ]
        end = self.tensors[f"{self.own}sub_GN"][0, 0]
        return torch.cat([piece for line in torch.cat(bands) for piece in (line, end)])


class MiniCPM(Joined):
    placeholder = "<unk>"

    def build(self, config):
        return minicpm_parts(config)[0]

    def views(self, part):
        """The overview, and rows of slices."""
        scale, most = self.settings["scale_resolution"], self.settings["max_slice_nums"]

        def fit(w, h):
            height = int(scale / math.sqrt(w / h))
            return [max(14, 14 * round(side / 14)) for side in (int(height * (w / h)), height)]

        image, (w, h) = part.image, part.image.size
        overview, m = image.resize(fit(w, h)), min(math.ceil(w * h / scale**2), most)
        if m == 1 or part.detail == "low":
            return overview, []
        _, total, across = min(
            (abs(math.log(w / h) - math.log(c / (n // c))), n, c)
            for n in (m - 1, m, m + 1)
            for c in range(1, n + 1)
            if 1 < n <= most and n % c == 0
        )
        down = total // across
        x, y = fit(round(w / across), round(h / down))
        large = image.resize((x * across, y * down))
        boxes = [[(c * x, r * y, c * x + x, r * y + y) for c in range(across)] for r in range(down)]
        return overview, [[large.crop(box) for box in row] for row in boxes]

    def prompt(self, conversation):
        def write_image(part):
            view = f"<image>{'<unk>' * len(self.tensors['resampler.query'])}</image>"
            rows = "\n".join(view * len(row) for row in self.views(part)[1])
            return f"{view}<slice>{rows}</slice>" if rows else view

        return self.tokenizer.encode(
            self.render(conversation, write_image), add_special_tokens=False
        )

    def encode(self, part):
        overview, rows = self.views(part)
        return torch.cat([self.resample(view) for row in [[overview], *rows] for view in row])

    def resample(self, view):
        tower, own = self.parts["vpm."], lambda name: self.parts[f"resampler.{name}."]
        grid = tower.embeddings.patch_embedding(normalised(view, 0.5, 0.5)[None])[0]
        x = grid.flatten(1).T
        fractions = torch.arange(0, 1 - 1e-6, 1 / torch.tensor(len(x)))
        columns = torch.bucketize(fractions, torch.arange(1 / 70, 1, 1 / 70), right=True)
        x = tower.encoder((x + tower.embeddings.position_embedding(columns))[None])[0][0]
        x = own("ln_kv")(own("kv_proj")(tower.post_layernorm(x)))
        rates = 10000 ** -np.linspace(0, 1, x.shape[1] // 4, endpoint=False)
        table = [
            np.r_[np.sin(c * rates), np.cos(c * rates), np.sin(r * rates), np.cos(r * rates)]
            for r, c in np.ndindex(*grid.shape[1:])
        ]
        keys = x + torch.tensor(np.array(table), dtype=torch.float32)
        attended = own("attn")(own("ln_q")(self.tensors["resampler.query"]), keys, x)[0]
        return own("ln_post")(attended) @ self.tensors["resampler.proj"]
