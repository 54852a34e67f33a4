"""The encoder-free Gemma 4: each token is a projection of its pixels plus a position embedding."""

from puna import nn
from puna.gguf.lazy_tensor import Array
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.vision import gemma4
from puna.models.vision.registry import converts_projector, projector
from puna.nn import Batch, Config, Value, Weights
from puna.nn.vision import Compute, Floats, Pixels


@projector("gemma4uv")
class Gemma4Unified(gemma4.Gemma4Vision):
    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        # The layer norms have PyTorch's usual epsilon. The file states that of the last norm.
        c = w.config
        norms = w.v.patch_norm.overriding({"attention.layer_norm_epsilon": 1e-5})
        nn.require(self.places >= self.most_tokens, "an image may have more tokens than positions")

        def vit_forward(batch: Batch, pixels: Value, positions: Value) -> Value:
            x = nn.linear(w.v.patch_embd, nn.layer_norm(norms["1"], pixels), c.width)
            x = nn.layer_norm(norms["3"], nn.layer_norm(norms["2"], x) + positions)
            return nn.linear(w.mm.input_projection, nn.unweighted_rms_norm(c, x), text.width)

        self._vit = self.trace(vit_forward, self.most_tokens, 3 * self.side**2, c.width)

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        positions = self.positions(view.shape[0] // self.side, view.shape[1] // self.side)
        return compute(self._vit, shaping.patches(view, self.side, self.mean, self.deviation), positions)


@converts_projector("gemma4uv", "Gemma4UnifiedForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    def channels_first(values: Array) -> Array:
        return values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)

    width = model.config.section("vision_config").count("mm_embed_dim", 3840)
    gemma4.describe(model, attention="vision")
    model.metadata |= {f"vision.{key}": 0 for key in ("block_count", "feed_forward_length", "attention.head_count")}
    model.metadata["vision.embedding_length"] = width
    model.drop(r"^(?!model\.(vision_embedder|embed_vision)\.)")
    model.rearrange(r"\.patch_ln1\.|\.patch_dense\.weight$", channels_first)
    model.split(r".*\.pos_embedding$", {"v.position_embd.weight": lambda table: table.swapaxes(0, 1)})
    model.rename(r".*\.patch_dense\.", "v.patch_embd.")
    model.rename(r".*\.patch_ln", "v.patch_norm.")
    model.rename(r".*\.pos_norm\.", "v.patch_norm.3.")
