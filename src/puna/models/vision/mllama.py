"""Llama 3.2 Vision: a local and a global transformer over a fixed number of tiles. The GGUF names are Ollama's.

As in training, the input is padded with blank tiles and rows, and the mask hides padding only from padding.
"""

import math
from collections.abc import Callable

import numpy as np

from puna import nn
from puna.gguf import fetch
from puna.media import shaping, tiling
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.settings import Whole
from puna.models.vision import colours, hugging_face, ollama
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

_ROUND = 8  # each tile has a multiple of this many rows


def _gated(w: Weights, entries: int, *shape: int) -> Callable[[int], Floats]:
    """A function that decodes one entry of a table, times its gate. The whole table would take hundreds of MB."""
    table = w.matrix(entries, math.prod(shape))
    gate = w.array(1, name="gate")
    return lambda entry: table.format.decode(fetch(table.data.reshape(entries, -1)[entry])).reshape(shape) * gate


def _layer(layer: Weights, x: Value, batch: Batch, blank: Value) -> Value:
    def gated(y: Value, name: str) -> Value:
        return y * layer.vector(1, name=name) if name in layer else y

    heads = layer.config.heads
    q, k, v = nn.project_qkv(layer, nn.layer_norm(layer.attn_norm, x))
    attended = vit.biased_attention(q, k, v, heads, batch, [vit.mask_bias(blank, blank, heads)])
    x += gated(nn.linear(layer.attn_output, attended, x.width), "attn_gate")
    return x + gated(nn.mlp(layer, nn.layer_norm(layer.ffn_norm, x), nn.exact_gelu), "ffn_gate")


@projector("mllama")
class Mllama(VisionEncoder):
    placeholder = "<|image|>"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        v = w.v
        self._size = c.count("image_size")
        self._tiles = c.count("max_num_tiles", high=64)
        self._rows = self.patches_along(self._size, 1) ** 2 + 1  # rows in a tile; the first is its class token
        self._grids = tiling.grids(self._tiles)  # the tables have an unused entry, then one for each grid
        self._spare = -self._rows % _ROUND
        self._most = min(max(1, most_tokens // self._rows), self._tiles) if most_tokens else self._tiles
        entries = len(self._grids) + 1
        self._class = v.lazy_array(c.width, name="class_embd")
        self._positions = v.position_embd.lazy_array(self._rows, c.width)
        self._gate = v.position_embd.array(1, name="gate")
        self._tile_positions = _gated(v.tile_position_embd, entries, self._tiles, self._rows, c.width)
        self._before = _gated(v.pre_tile_position_embd, entries, self._tiles, 1, c.width)
        self._after = _gated(v.post_tile_position_embd, entries, self._tiles, 1, c.width)
        kept = c.metadata.integers(c.key("intermediate_layers_indices"), low=0, high=c.depth - 1)
        nn.require(0 < len(kept) <= c.depth, "too few or too many layers are passed on")

        def vit_forward(
            batch: Batch, patches: Value, before: Value, after: Value, present: Value, blank: Value
        ) -> Value:
            states = [nn.layer_norm(v.pre_ln, vit.convolution(v.patch_embd, patches, c.width, self.patch) + before)]
            states[0] *= present
            for layer in v.layers:
                states.append(_layer(layer, states[-1], batch, blank))
            x = nn.layer_norm(v.post_ln, states[-1]) + after
            for layer in v["global"].stack(c.count("global.block_count")):
                x = _layer(layer, x, batch, blank)
            earlier = nn.concat([states[i] for i in kept], groups=c.width)  # the inputs of these layers
            return nn.linear(w.mm["0"], nn.concat([x, earlier]), text.width)

        self._vit = self.trace(
            vit_forward, self._tiles * (self._rows + self._spare), 3 * self.patch**2, c.width, c.width, 1, 1
        )

    def preprocess(self, image: Pixels) -> ProcessedImage:
        view = tiling.on_canvas(image, self._size, self._most)
        tiles = view.shape[0] * view.shape[1] // self._size**2
        return ProcessedImage([view], [PlaceholderTokens(1, self.placeholder, attended=tiles * self._rows)])

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        entry = 1 + self._grids.index((view.shape[0] // self._size, view.shape[1] // self._size))
        tiles = [
            shaping.patches(tile, self.patch, self.mean, self.deviation) for tile in shaping.tiles(view, self._size)
        ]
        patches = np.pad(tiles, [(0, self._tiles - len(tiles)), (1, 0), (0, 0)])
        before = self._tile_positions(entry) + self._positions() * self._gate
        before[:, 0] += self._class()
        before[:, 1:] += self._before(entry)
        present = np.ones((self._tiles, self._rows, 1), bool)
        patches, before, present = (np.pad(x, [(0, 0), (0, self._spare), (0, 0)]) for x in (patches, before, present))
        real = present & (np.arange(self._tiles) < len(tiles))[:, None, None]
        inputs = patches, before, np.broadcast_to(self._after(entry), before.shape), present, ~real
        return compute(self._vit, *(x.reshape(real.size, -1) for x in inputs))[real.ravel()]


@converts_projector("mllama", "MllamaForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    config = model.config = model.config.section("vision_config")
    processor = hugging_face.processor(model)
    size = config.count("image_size")
    tiles = config.count("max_num_tiles", 4)
    config.assume(num_attention_heads=config.count("attention_heads", 16), layer_norm_eps=1e-5)
    config.require(hidden_act="gelu", norm_eps=1e-5)
    processor.require(resample=2, size={"height": size, "width": size}, max_image_tiles=tiles)
    hugging_face.describe_tower(model, processor, colours.CLIP)
    model.metadata |= {
        "vision.global.block_count": config.count("num_global_layers"),
        "vision.intermediate_layers_indices": config.get("intermediate_layers_indices", list[Whole]),
        "vision.max_num_tiles": tiles,
    }
    model.drop(r"^(?!(model\.)?(vision_model|multi_modal_projector)\.)")
    names = {
        r"^(model\.)?vision_model\.": "v.",
        r"^(model\.)?multi_modal_projector\.": "mm.0.",
        r"\.global_transformer\.layers\.": ".global.blk.",
        r"\.transformer\.layers\.": ".blk.",
        r"\.gated_positional_embedding\.tile_embedding\.": ".tile_position_embd.",
        r"\.gated_positional_embedding\.embedding$": ".position_embd.weight",
        r"(\.gated|_tile)_positional_embedding(\.embedding)?\.": r"\1_position_embd.",
        r"\.gated_position": ".position",
        r"_embedding\b": "_embd",
        r"\.layernorm_(pre|post)\.": r".\1_ln.",
        r"\.input_layernorm\.": ".attn_norm.",
        r"\.post_attention_layernorm\.": ".ffn_norm.",
        r"\.self_attn\.o_proj\.": ".attn_output.",
        r"\.self_attn\.(\w)_proj\.": r".attn_\1.",
        r"\.mlp\.fc1\.": ".ffn_up.",
        r"\.mlp\.fc2\.": ".ffn_down.",
        r"\.gate_(attn|ffn)$": r".\1_gate",
    }
    for theirs, ours in names.items():
        model.rename(theirs, ours)
    model.compute(r"gate$", np.tanh)
    model.add("v.tile_position_embd.gate", model.tensor("v.position_embd.gate"))
    model.compute(r"^v\.position_embd\.gate$", lambda gate: 1 - gate)


@from_ollama("mllama", "mllama")
def translate(file: Translation) -> None:
    ollama.describe_colours(file, colours.CLIP)
