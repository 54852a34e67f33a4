"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and clipped gates."""

import math

from puna import nn
from puna.errors import ModelFileError
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.models import fp4, hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import TOKENIZER, Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 2
_LIMIT = 7.0
_SLOPE = 1.702


@family("gpt-oss")
def gpt_oss(w: Weights, c: Config, batch: Batch) -> Value:
    base = c.positive("rope.freq_base", 10000)
    nn.require(c.positive("rope.freq_base_swa", base) == base, "its windowed layers have a rope base of their own")
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, whole_pairs=False)
    for layer in w.layers:
        window = layer.config.sliding_window(_PERIOD)
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope, window=window)
        normed = nn.rms_norm(layer.post_attention_norm, x)
        x += nn.routed_experts(layer, normed, _gate, nn.route(layer, normed), _up)
    return nn.lm_head(w, x, batch)


def _up(x: Value) -> Value:
    return nn.clip(x, -_LIMIT, _LIMIT) + 1


def _gate(x: Value) -> Value:
    x = nn.clip(x, -math.inf, _LIMIT)
    return x * nn.sigmoid(x * _SLOPE)


@converts("gpt-oss", "GptOssForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(head_dim=64, rope_theta=150000, rms_norm_eps=1e-5, sliding_window=128)
    config.require(swiglu_limit=_LIMIT, swiglu_alpha=_SLOPE)
    hugging_face.describe_decoder(model)
    hugging_face.describe_windows(model, _PERIOD)
    model.metadata |= {
        "expert_count": config.count("num_local_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("intermediate_size"),
    }
    model.rename(r"\.sinks$", ".sinks.weight")
    model.rearrange(r"_proj$", lambda matrices: matrices.swapaxes(1, 2))
    # The rows of the gate and of the up projection alternate.
    model.split(r"gate_up_proj", {"gate_proj": lambda rows: rows[:, 0::2], "up_proj": lambda rows: rows[:, 1::2]})
    model.rename(r"_proj$", "_proj.weight")
    model.rename(r"_proj_bias$", "_proj.bias")
    for name in model.matching(r"_proj_blocks$"):
        stem = name.removesuffix("_blocks")
        model.add(f"{stem}.weight", _mxfp4(model.tensor(name), model.tensor(f"{stem}_scales")))
    model.drop(r"_proj_(blocks|scales)$")


def _mxfp4(codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Repack the published MXFP4 weights as GGUF blocks, without loss."""
    if len(codes.shape) != 4 or codes.shape != (*scales.shape, 16):
        raise ModelFileError(f"MXFP4 blocks of the shape {codes.shape} do not suit scales of {scales.shape}")

    def load() -> Array:
        return fp4.packed(scales.load(), fp4.unpacked(codes.load()))

    return LazyTensor((*scales.shape[:2], 32 * scales.shape[2]), load, encoded="MXFP4")


@from_ollama("gptoss")
def translate(file: Translation) -> None:
    file.rename_architecture("gpt-oss")
    file.default("rope.scaling.type", "yarn")
    file.values[TOKENIZER + "pre"] = "gpt-4o"
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename(r"\.ffn_norm\.", ".post_attention_norm.")
