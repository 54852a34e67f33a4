"""Pixtral and Mistral 3: a ViT on the image at its own size, with a break token after each row of tokens."""

import math
from typing import Any

import numpy as np

from puna import nn
from puna.errors import ModelFileError
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.hugging_face import interleave_rope
from puna.models.ollama import Translation
from puna.models.settings import JsonConfig
from puna.models.vision import colours, hugging_face, ollama
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

_BREAK = "[IMG_BREAK]"
_EPSILON = 1e-5


@projector("pixtral")
class Pixtral(VisionEncoder):
    placeholder = "[IMG]"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        self._merge = c.count("spatial_merge_size", 1, high=16)
        self._side = self.patch * self._merge  # the side of a token, in pixels
        self._longest = c.count("preproc_image_size", c.count("image_size"), high=1 << 14)
        largest = math.ceil(self._longest / self._side) ** 2
        self._most_tokens = min(most_tokens or largest, largest)
        self._frequencies = vit.axis_frequencies(c, 10000, staggered=True)
        activation = nn.exact_gelu if c.metadata.flag("clip.use_gelu", False) else nn.silu
        w.v.token_embd.discard()  # llama.cpp's copy of the embedding of a break

        def vit_forward(batch: Batch, patches: Value, angles: Value) -> Value:
            x = nn.rms_norm(w.v.pre_ln, vit.convolution(w.v.patch_embd, patches, c.width, self.patch))
            rope = nn.Rope(angles, c.flag("rope.neighbours", True))
            for layer in w.v.layers:
                x = vit.block(layer, x, batch, activation, rope, norm=nn.rms_norm)
            if not w.mm.patch_merger:  # the first Pixtral
                return x
            return nn.normalize(x, x.width, text.epsilon("layer_norm_rms_epsilon")) * w.mm.input_norm.vector(x.width)

        def project(batch: Batch, x: Value) -> Value:
            x = nn.linear(w.mm.patch_merger, x, c.width) if w.mm.patch_merger else x
            return nn.linear(w.mm["2"], nn.exact_gelu(nn.linear(w.mm["1"], x, text.width)), text.width)

        self._vit = self.trace(vit_forward, self._most_tokens * self._merge**2, 3 * self.patch**2, c.key_width)
        self._project = self.trace(project, self._most_tokens, c.width * self._merge**2)

    def preprocess(self, image: Pixels) -> ProcessedImage:
        grids = (self._grid(image, longest) for longest in range(self._longest, 0, -self._side))
        rows, columns = next(grid for grid in grids if math.prod(grid) <= self._most_tokens)
        line: list[str | PlaceholderTokens] = [PlaceholderTokens(columns, self.placeholder), _BREAK]
        view = shaping.resized(image, rows * self._side, columns * self._side, "bicubic")
        return ProcessedImage([view], [*(line * rows)[:-1], "[IMG_END]"])

    def _grid(self, image: Pixels, longest: int) -> list[int]:
        """An image is only ever shrunk, and then stretched to whole tokens."""
        ratio = max(1, max(image.shape[:2]) / longest)
        return [max(1, math.ceil(int(n / ratio) / self._side)) for n in image.shape[:2]]

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        grid = view.shape[0] // self.patch, view.shape[1] // self.patch
        patches = shaping.patches(view, self.patch, self.mean, self.deviation)
        x = compute(self._vit, patches, vit.rope_2d_table(np.indices(grid), self._frequencies))
        return compute(self._project, shaping.merged(x.reshape(*grid, -1), self._merge, channels_first=True))


@converts_projector("pixtral", "Mistral3ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    whole = model.config
    model.config = model.config.section("vision_config")
    config = model.config
    processor = hugging_face.processor(model)
    whole.require(projector_hidden_act="gelu", vision_feature_layer=-1)
    config.assume(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16)
    config.assume(image_size=1024, patch_size=16, hidden_act="gelu", layer_norm_eps=_EPSILON)
    activation = "gelu" if config.values["hidden_act"] == "gelu" else "silu"
    config.require(model_type="pixtral", hidden_act=activation)
    processor.require(resample=3)
    hugging_face.describe_tower(model, processor, colours.CLIP)
    hugging_face.describe_rope(model, 10000)
    model.metadata |= {
        f"use_{activation}": True,
        "vision.spatial_merge_size": whole.count("spatial_merge_size", 2),
        "vision.preproc_image_size": processor.section("size").count("longest_edge", config.count("image_size")),
    }
    row = _break_token(model)
    model.split(r".*\.embed_tokens\.weight$", {"v.token_embd.img_break": lambda table: table[row]})
    model.rename(r"^model\.(?=vision_tower\.|multi_modal_projector\.)", "")
    model.drop(r"^(?!vision_tower\.|multi_modal_projector\.|v\.)")
    model.rename(r"^multi_modal_projector\.linear_", "mm.")
    interleave_rope(model, config.count("hidden_size") // config.count("num_attention_heads"))


def _break_token(model: Checkpoint) -> int:
    tokenizer = JsonConfig.read(model.folder / "tokenizer.json")
    for token in tokenizer.get("added_tokens", list[dict[str, Any]], []):
        if token.get("content") == _BREAK:
            return JsonConfig(tokenizer.path, token).count("id")
    raise ModelFileError(f"{tokenizer.path} lacks {_BREAK}; use the model's own tokenizer")


@from_ollama("pixtral", "mistral3")
def translate(file: Translation) -> None:
    ollama.describe_colours(file, colours.CLIP)
    file.alias("spatial_merge_size", "vision.spatial_merge_size")
    file.default("vision.attention.layer_norm_epsilon", _EPSILON)
    file.set("vision.rope.neighbours", False)  # Ollama permutes Q and K only in the language model
    ollama.rename_layers(file)
    file.rename(r"^v\.patch_conv\.", "v.patch_embd.")
    file.rename(r"^v\.encoder_norm\.", "v.pre_ln.")
    file.rename(r"^mm\.linear_", "mm.")
    file.rename(r"^mm\.norm\.", "mm.input_norm.")
    file.rename(r"\.merging_layer\.", ".")
