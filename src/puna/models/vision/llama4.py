"""Llama 4: a ViT and a pixel shuffle on each tile of the best-fitting canvas, and then on the whole image."""

import numpy as np

from puna import nn
from puna.media import shaping, tiling
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.vision import colours, hugging_face, ollama
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

_TILES = 16


@projector("llama4")
class Llama4(VisionEncoder):
    placeholder = "<|image|>"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        self._tile = c.count("image_size")
        self._shuffle = c.count("projector.scale_factor", 2)
        self._side = self.patches_along(self._tile, self._shuffle)
        self._placeholders = PlaceholderTokens((self._side // self._shuffle) ** 2, "<|patch|>")
        self._most_tiles = c.count("preproc_max_tiles", _TILES, high=256)
        if most_tokens:
            self._most_tiles = min(self._most_tiles, max(1, most_tokens // self._placeholders.length - 1))
        self._frequencies = vit.axis_frequencies(c, 10000)
        self._positions = w.v.position_embd.lazy_array(self._side**2 + 1, c.width)

        def vit_forward(batch: Batch, patches: Value, positions: Value, angles: Value, is_class: Value) -> Value:
            x = nn.linear(w.v.patch_embd, patches, c.width) + is_class * w.v.vector(c.width, name="class_embd")
            x = nn.layer_norm(w.v.pre_ln, x + positions)
            rope = nn.Rope(angles, interleaved=True)
            for layer in w.v.layers:
                x = vit.block(layer, x, batch, nn.exact_gelu, rope)
            return nn.layer_norm(w.v.post_ln, x)

        def project(batch: Batch, x: Value) -> Value:
            for layer in (w.mm.model.mlp["1"], w.mm.model.mlp["2"]):
                x = nn.exact_gelu(nn.linear(layer, x, layer.shape_of()[0]))
            return nn.linear(w.mm.model.fc, x, text.width)

        self._vit = self.trace(vit_forward, self._side**2 + 1, 3 * self.patch**2, c.width, c.key_width, 1)
        self._project = self.trace(project, self._placeholders.length, c.width * self._shuffle**2)

    def preprocess(self, image: Pixels) -> ProcessedImage:
        canvas = tiling.on_canvas(image, self._tile, self._most_tiles)
        rows, columns = (side // self._tile for side in canvas.shape[:2])
        views = list(shaping.tiles(canvas, self._tile))
        parts: list[str | PlaceholderTokens] = []
        if len(views) > 1:
            views.append(shaping.resized(image, self._tile, self._tile, "bilinear"))
            for column in list(range(1, columns + 1)) * rows:
                parts += [self._placeholders, "<|tile_x_separator|>" if column < columns else "<|tile_y_separator|>"]
        return ProcessedImage(views, ["<|image_start|>", *parts, self.placeholder, self._placeholders, "<|image_end|>"])

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        """The class token comes last and has no pixels. It has RoPE position 0, so the patches count from 1."""
        patches = np.pad(shaping.patches(view, self.patch, self.mean, self.deviation), [(0, 1), (0, 0)])
        places = np.pad(np.indices((self._side, self._side))[::-1].reshape(2, -1) + 1, [(0, 0), (0, 1)])
        angles = vit.rope_2d_table(places, self._frequencies)
        is_class = places[0, :, None] == 0
        x = compute(self._vit, patches, self._positions(), angles, is_class)[:-1]
        return compute(self._project, shaping.merged(x.reshape(self._side, self._side, -1), self._shuffle))


@converts_projector("llama4", "Llama4ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    model.config = config = model.config.section("vision_config")
    config.assume(hidden_size=768, intermediate_size=5632, num_hidden_layers=34, num_attention_heads=16)
    config.assume(image_size=448, patch_size=14, layer_norm_eps=1e-5)  # transformers never reads `norm_eps`
    config.require(hidden_act="gelu", pixel_shuffle_ratio=0.5, vision_feature_select_strategy="default")
    size = config.count("image_size")
    processor = hugging_face.processor(model)
    processor.require(resample=2, size={"height": size, "width": size}, resize_to_max_canvas=False)
    hugging_face.describe_tower(model, processor, colours.HALVES)
    hugging_face.describe_rope(model, 10000)
    model.metadata |= {
        "use_gelu": True,
        "vision.projector.scale_factor": 2,
        "vision.preproc_max_tiles": processor.count("max_patches", _TILES),
    }
    model.drop(r"^(?!vision_model\.|multi_modal_projector\.)")
    model.rename(r"_embedding_vlm$", r"\g<0>.weight")
    model.rename(r"^vision_model\.model\.layers\.(\d+)\.post_attention_layernorm\.", r"v.blk.\1.ln2.")
    _rename_projection(model, "vision_model", "multi_modal_projector")


@from_ollama("llama4", "llama4")
def translate(file: Translation) -> None:
    ollama.describe_colours(file, colours.HALVES)
    file.alias("vision.layer_norm_epsilon", "vision.attention.layer_norm_epsilon")
    _rename_projection(file, "v", "mm")
    ollama.rename_layers(file)
    file.rename(r"^v\.(patch|class)_embedding", r"v.\1_embd")
    file.rename(r"^v\.positional_embedding_vlm$", "v.position_embd.weight")
    file.rename(r"^v\.layernorm_(pre|post)\.", r"v.\1_ln.")


def _rename_projection(tensors: Checkpoint | Translation, encoder: str, projection: str) -> None:
    tensors.rename(rf"^{encoder}\.vision_adapter\.mlp\.fc", "mm.model.mlp.")
    tensors.rename(rf"^{projection}\.linear_1\.", "mm.model.fc.")
