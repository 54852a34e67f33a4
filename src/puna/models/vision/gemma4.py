"""Gemma 4: the image is resized to a set area at its own aspect ratio, encoded by Gemma-style layers, and pooled."""

import math

import numpy as np

from puna import nn
from puna.gguf import fetch
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.vision import colours, hugging_face, ollama
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

# The usual and the largest of the budgets that it was trained with.
_USUAL_TOKENS = 280
_MOST_TOKENS = 1120


class Gemma4Vision(VisionEncoder):
    """The base of the Gemma 4 models that have a ViT and of the one that projects pixels directly."""

    placeholder = "<|image|>"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        self.pool = c.count("projector.scale_factor", 3, high=16)
        self.side = self.patch * self.pool  # the side of a token, in pixels
        stated = c.count("image_max_pixels", _USUAL_TOKENS * self.side**2, low=self.side**2) // self.side**2
        self.most_tokens = min(most_tokens or stated, _MOST_TOKENS)
        # llama.cpp's files do not say whether image tokens are bidirectional. Of the published models, those with
        # per-layer embeddings are causal.
        if c.flag("bidirectional_tokens", not text.count("embedding_length_per_layer_input", 0, low=0)):
            self.longest_span = self.most_tokens
        places = math.prod(w.v.position_embd.shape_of()) // (2 * c.width)
        self.places = places
        self._tables = w.v.position_embd.matrix(2, places, c.width)

    def preprocess(self, image: Pixels) -> ProcessedImage:
        factor = math.sqrt(self.most_tokens * self.side**2 / (image.shape[0] * image.shape[1]))
        rows, columns = (min(max(1, int(factor * n / self.side)), self.most_tokens) for n in image.shape[:2])
        view = shaping.resized(image, rows * self.side, columns * self.side, "bicubic")
        return ProcessedImage(
            [view],
            ["<|image>", PlaceholderTokens(rows * columns, "<pad>", bidirectional=self.longest_span > 0), "<image|>"],
        )

    def positions(self, rows: int, columns: int) -> Floats:
        """Each patch's column embedding plus its row embedding. Only the needed start of each long table is read."""
        tables = self._tables.data.reshape(2, self.places, -1)
        decode = self._tables.format.decode
        across, down = (decode(fetch(table[:n].ravel())).reshape(n, -1) for table, n in zip(tables, (columns, rows)))
        return (down[:, None] + across).reshape(rows * columns, -1)


@projector("gemma4v")
class Gemma4(Gemma4Vision):
    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        nn.require(self.places >= self.most_tokens * self.pool, "an image may have more patches than positions")
        self._frequencies = vit.axis_frequencies(c, 100)

        def vit_forward(batch: Batch, patches: Value, positions: Value, angles: Value) -> Value:
            x = vit.convolution(w.v.patch_embd, patches * 2 - 1, c.width, self.patch) + positions
            for layer in w.v.layers:
                x += nn.rms_norm(layer.attn_post_norm, _attention(layer, nn.rms_norm(layer.ln1, x), batch, angles))
                x += nn.rms_norm(layer.ffn_post_norm, nn.gated_mlp(layer, nn.rms_norm(layer.ln2, x), nn.gelu))
            return x

        def project(batch: Batch, x: Value) -> Value:
            x *= math.sqrt(x.width)
            if "std_bias" in w.v:
                x = (x - w.v.vector(x.width, name="std_bias")) * w.v.vector(x.width, name="std_scale")
            return nn.linear(w.mm.input_projection, nn.unweighted_rms_norm(c, x), text.width)

        self._vit = self.trace(vit_forward, self.most_tokens * self.pool**2, 3 * self.patch**2, c.width, c.key_width)
        self._project = self.trace(project, self.most_tokens, c.width)

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        grid = view.shape[0] // self.patch, view.shape[1] // self.patch
        patches = shaping.patches(view, self.patch, self.mean, self.deviation)
        angles = vit.rope_2d_table(np.indices(grid)[::-1], self._frequencies)
        x = compute(self._vit, patches, self.positions(*grid), angles)
        return compute(self._project, shaping.pooled(x.reshape(*grid, -1), self.pool))


def _attention(layer: Weights, x: Value, batch: Batch, angles: Value) -> Value:
    """Attention with 2-D RoPE, in which each half of a head is rotated by one axis.

    Queries and keys are permuted alike, so that one RoPE operation does both halves and the scores are unchanged.
    """
    c = layer.config
    (q, k, v) = nn.project_qkv(layer, x)
    rope = nn.Rope(angles, interleaved=False)
    width = c.key_width
    order = np.arange(q.width).reshape(c.heads, 2, 2, -1).swapaxes(1, 2)
    q = rope(nn.rms_norm(layer.attn_q_norm, q, width).columns(order), width)
    k = rope(nn.rms_norm(layer.attn_k_norm, k, width).columns(order), width)
    keys = nn.write_kv_cache(k, nn.unweighted_rms_norm(c, v, width), c.heads, batch)
    return nn.linear(layer.attn_out, nn.attend(q, keys, scale=1), x.width)


@converts_projector("gemma4v", "Gemma4ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    describe(model)
    config = model.config
    heads = config.count("num_attention_heads")
    patch = config.count("patch_size")
    config.require(hidden_activation="gelu_pytorch_tanh", num_key_value_heads=heads)
    config.require(head_dim=config.count("hidden_size") // heads)
    hugging_face.describe_rope(model, 100)
    model.drop(r"^(?!model\.(vision_tower|embed_vision)\.)")
    model.rearrange(r"\.input_proj\.", lambda rows: rows.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2))
    model.rename(r"_embedding_table$", r"\g<0>.weight")
    model.rename(r"^model\.vision_tower\.encoder\.layers\.(\d+)\.(self_attn|mlp)\.", r"v.blk.\1.")
    model.rename(r"\.([qkv])_proj\.(linear\.)?", r".attn_\1.")
    model.rename(r"\.o_proj\.(linear\.)?", ".attn_out.")
    model.rename(r"\.(gate|up|down)_proj\.(linear\.)?", r".ffn_\1.")
    model.rename(r"\.([qk]_norm)\.", r".attn_\1.")
    model.rename(r"^model\.vision_tower\.encoder\.", "vision_model.model.")


def describe(model: Checkpoint, attention: str | None = None) -> None:
    """Write the metadata common to every Gemma 4, and leave `model.config` as the vision section.

    `attention` is the default of `use_bidirectional_attention`.
    """
    bidirectional = model.config.section("text_config").values.get("use_bidirectional_attention", attention) == "vision"
    model.config = config = model.config.section("vision_config")
    config.assume(hidden_size=768, intermediate_size=3072, num_hidden_layers=16, num_attention_heads=12, patch_size=16)
    config.values |= {"layer_norm_eps": config.real("rms_norm_eps", 1e-6), "image_size": 224}  # llama.cpp wants a size
    patch = config.count("patch_size")
    pool = config.count("pooling_kernel_size", 3)
    processor = hugging_face.processor(model)
    processor.require(resample=3, do_normalize=False, patch_size=patch, pooling_kernel_size=pool)
    processor.values |= {"do_normalize": True, **colours.UNCHANGED}
    hugging_face.describe_tower(model, processor, colours.UNCHANGED)
    model.metadata |= {
        "use_gelu": True,
        "vision.projector.scale_factor": pool,
        "vision.image_max_pixels": processor.count("max_soft_tokens", _USUAL_TOKENS) * (patch * pool) ** 2,
        "vision.bidirectional_tokens": bidirectional,
    }


@from_ollama("gemma4v", "gemma4")
def translate(file: Translation) -> None:
    ollama.describe_colours(file, colours.UNCHANGED)
    file.rename(r"^model\.vision_tower\.", "v.")
    file.set_aside("v.clamp_data")  # a copy of the clipping bounds that are stored with each matrix
