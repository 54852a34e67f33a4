"""Qwen2-VL and Qwen2.5-VL. The latter has gated MLPs, RMS norms, and window attention in most layers."""

import numpy as np

from puna import nn
from puna.models.checkpoint import Checkpoint
from puna.models.hugging_face import equal_parts
from puna.models.ollama import Translation
from puna.models.settings import Whole
from puna.models.vision import colours, ollama, qwen
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels

_WINDOW = 112  # a window's side in pixels
_PERIOD = 8  # of the layers with full attention
_MERGER = {r"merger\.ln_q\.": "v.post_ln.", r"merger\.mlp\.": "mm."}


@projector("qwen2vl_merger")
@projector("qwen2.5vl_merger")
class Qwen2VL(qwen.QwenVision):
    least_tokens = 4

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        is_qwen25 = bool(w.v.blk["0"].ffn_gate)
        norm, activation = (nn.rms_norm, nn.silu) if is_qwen25 else (nn.layer_norm, nn.quick_gelu)
        period = c.count("n_wa_pattern") if is_qwen25 else 1
        self._window = c.count("window_size", _WINDOW, low=self.side) // self.side if is_qwen25 else 1
        w.v.position_embd.discard()  # early files have zeros there

        def vit_forward(batch: Batch, patches: Value, angles: Value) -> Value:
            x = self.embed(w, patches)
            rope = nn.Rope(angles, interleaved=False)
            for i, layer in enumerate(w.v.layers, 1):
                x = vit.block(layer, x, batch, activation, rope, norm=norm, windowed=i % period > 0)
            return norm(w.v.post_ln, x)

        def project(batch: Batch, x: Value) -> Value:
            return qwen.merger(w.mm["0"], w.mm["2"], x, text.width)

        self._vit = self.trace(vit_forward, self.most_patches, 3 * self.patch**2, c.key_width)
        self._project = self.trace(project, self.most_tokens, c.width * self.merge**2)

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        tokens = self.tokens(view)
        down, across = np.indices(tokens.shape[:2]).reshape(2, -1) // self._window
        windows = down * (across[-1] + 1) + across
        order = np.argsort(windows, kind="stable")
        patches = tokens.reshape(len(order), -1)[order].ravel()
        x = compute(self._vit, *self.inputs(view, patches), windows=np.bincount(windows) * self.merge**2)
        return compute(self._project, x.reshape(len(order), -1))[np.argsort(order)]


@converts_projector("qwen2vl_merger", "Qwen2VLForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    model.config = config = model.config.section("vision_config")
    config.require(hidden_act="quick_gelu")
    config.values["hidden_size"] = width = config.count("embed_dim", 1280)  # the config gives the LLM's here
    config.assume(intermediate_size=int(width * config.real("mlp_ratio", 4)))
    _convert_tower(model)


@converts_projector("qwen2.5vl_merger", "Qwen2_5_VLForConditionalGeneration")
def convert_qwen25(model: Checkpoint) -> None:
    model.config = config = model.config.section("vision_config")
    config.assume(hidden_size=3584, intermediate_size=3420, fullatt_block_indexes=[7, 15, 23, 31])
    _convert_tower(model)
    depth = config.count("depth")
    period = min(config.get("fullatt_block_indexes", list[Whole]), default=depth) + 1
    config.require(hidden_act="silu", fullatt_block_indexes=list(range(period - 1, depth, period)))
    model.metadata |= {
        "use_silu": True,
        "vision.n_wa_pattern": period,
        "vision.window_size": config.count("window_size", _WINDOW),
    }


def _convert_tower(model: Checkpoint) -> None:
    model.config.assume(depth=32, patch_size=14, image_size=560)  # llama.cpp wants a size, though there is none
    qwen.convert_tower(model, colours.CLIP)
    model.split(r"\.attn\.qkv\.", equal_parts(".attn.q.", ".attn.k.", ".attn.v."))
    for theirs, ours in _MERGER.items():
        model.rename(rf"^visual\.{theirs}", ours)


@from_ollama("qwen2.5vl_merger", "qwen2vl")
def translate(file: Translation) -> None:
    whole = file.metadata.integers(file.key("vision.fullatt_block_indexes"), np.zeros(0, np.int64))
    file.set("vision.n_wa_pattern", int(min(whole, default=_PERIOD - 1)) + 1)
    ollama.describe_colours(file, colours.CLIP)
    for theirs, ours in _MERGER.items():
        file.rename(rf"^v\.{theirs}", ours)
    file.rename(r"^v\.patch_embd_0\.weight", "v.patch_embd.weight")
    file.rename(r"^v\.patch_embd_1\.weight", "v.patch_embd.weight.1")
