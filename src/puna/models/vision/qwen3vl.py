"""Qwen3-VL and Qwen3.5. Qwen3-VL has DeepStack: features from middle ViT layers are added to the first text layers."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from puna import nn
from puna.gguf import fetch
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.settings import Whole
from puna.models.vision import colours, ollama, qwen
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels

_KIND = "qwen3vl_merger"


@projector(_KIND)
class Qwen3VL(qwen.QwenVision):
    least_tokens = 64

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        side = math.isqrt(math.prod(w.v.position_embd.shape_of()) // c.width)
        self._positions = w.v.position_embd.lazy_array(side**2, c.width)
        self._table_shape = (side, side, c.width)
        taps = {i: tap for i in range(len(w.v.layers)) if (tap := w.v.deepstack[str(i)]).fc1}
        nn.require(len(taps) == text.count("n_deepstack_layers", 0, low=0), "its projector is another model's")
        self.width *= 1 + len(taps)

        def vit_forward(batch: Batch, patches: Value, angles: Value, positions: Value) -> Value:
            x = self.embed(w, patches) + positions
            rope = nn.Rope(angles, interleaved=False)
            tapped = []
            for i, layer in enumerate(w.v.layers):
                x = vit.block(layer, x, batch, nn.gelu, rope)
                if i in taps:
                    tapped.append(x)
            return nn.concat([nn.layer_norm(w.v.post_ln, x), *tapped])

        def project(batch: Batch, x: Value) -> Value:
            last, *tapped = x.split(*[c.width * self.merge**2] * (1 + len(taps)), groups=self.merge**2)
            deep = [
                qwen.merger(t.fc1, t.fc2, nn.layer_norm(t.norm, y), text.width) for t, y in zip(taps.values(), tapped)
            ]
            return nn.concat([qwen.merger(w.mm["0"], w.mm["2"], last, text.width), *deep])

        self._vit = self.trace(vit_forward, self.most_patches, 3 * self.patch**2, c.key_width, c.width)
        self._project = self.trace(project, self.most_tokens, c.width * self.merge**2 * (1 + len(taps)))

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        order = self.tokens(view).ravel()
        rows, columns = (length // self.patch for length in view.shape[:2])
        table = self._positions().reshape(self._table_shape)
        positions = shaping.interpolated(table, rows, columns, "bilinear", corners=True)
        x = compute(self._vit, *self.inputs(view, order), positions.reshape(len(order), -1)[order])
        return compute(self._project, x.reshape(len(order) // self.merge**2, -1))


def _names(taps: Iterable[int]) -> dict[str, str]:
    """Renames from the tensor names of transformers and Ollama to those of llama.cpp, in the order they apply."""
    return {
        **{rf"^v\.deepstack_merger(_list)?\.{i}\.": f"v.deepstack.{layer}." for i, layer in enumerate(taps)},
        r"^v\.patch_embed\.(proj\.)?": "v.patch_embd.",
        r"^v\.pos_embed\.": "v.position_embd.",
        r"^v\.merger\.norm\.": "v.post_ln.",
        r"^v\.merger\.linear_fc1\.": "mm.0.",
        r"^v\.merger\.linear_fc2\.": "mm.2.",
        r"\.mlp\.linear_fc1\.": ".ffn_up.",
        r"\.mlp\.linear_fc2\.": ".ffn_down.",
        r"\.linear_fc": ".fc",
        r"\.norm([12])\.": r".ln\1.",
    }


@converts_projector(_KIND, "Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    model.config = model.config.section("vision_config")
    _convert_tower(model, model.config.get("deepstack_visual_indexes", list[Whole], [8, 16, 24]))


@converts_projector(_KIND, "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")
def convert_without_taps(model: Checkpoint) -> None:
    model.config = model.config.section("vision_config")
    _convert_tower(model, [])


def _convert_tower(model: Checkpoint, taps: list[int]) -> None:
    config = model.config
    config.assume(depth=27, hidden_size=1152, intermediate_size=4304, patch_size=16)
    config.assume(image_size=math.isqrt(config.count("num_position_embeddings", 2304)) * config.count("patch_size"))
    qwen.convert_tower(model, colours.HALVES)
    tapped = [i in taps for i in range(config.count("depth"))]
    config.require(hidden_act="gelu_pytorch_tanh", deepstack_visual_indexes=np.flatnonzero(tapped).tolist())
    model.metadata |= {"use_gelu": True, "vision.is_deepstack_layers": tapped}
    model.rename(r"^visual\.(?!blocks\.\d+\.attn\.)", "v.")
    for theirs, ours in ({r"^v\.blocks\.": "v.blk."} | _names(taps)).items():
        model.rename(theirs, ours)


@from_ollama(_KIND, "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
def translate(file: Translation) -> None:
    file.alias("vision.shortest_edge", "vision.image_min_pixels")
    file.alias("vision.longest_edge", "vision.image_max_pixels")
    file.default("vision.attention.layer_norm_epsilon", 1e-6)
    ollama.describe_colours(file, colours.HALVES)
    taps = file.metadata.integers(file.key("vision.deepstack_visual_indexes"), np.zeros(0, np.int64))
    nn.require(len(taps) <= len(file.tensors), f"{len(taps)} layers of its image encoder give rows")
    for theirs, ours in _names(taps).items():
        file.rename(theirs, ours)
    if both := file.tensors.get("v.patch_embd.weight"):  # [output and colour, frame, row, column]
        nn.require(len(both.shape) == 4 and both.shape[1] == 2, "its patch embedding is not for two frames")
        frames = fetch(both.data).reshape(both.shape[0], 2, -1)
        shape = (both.shape[0] // 3, 3, *both.shape[2:])
        nn.require(both.shape[0] % 3 == 0, "its patch embedding is not for three colours")
        for i, name in enumerate([both.name, f"{both.name}.1"]):
            file.tensors[name] = replace(both, name=name, shape=shape, data=frames[:, i].ravel(), mapping=None)
