"""Gemma 4: per-layer embeddings, late layers that share the KV cache of earlier ones, and an optional MoE."""

import math
from functools import partial

import numpy as np

from puna import nn
from puna.errors import UnsupportedError
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import gemma
from puna.models.ollama import TOKENIZER, VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import JsonConfig, Whole
from puna.nn import Batch, Config, Value, Weights


@family("gemma4")
def gemma4(w: Weights, c: Config, batch: Batch) -> Value:
    x = gemma.embed(w, batch)
    attention = SharedAttention(w, batch, period=6)
    extras = layer_inputs(w, x, batch) if c.count("embedding_length_per_layer_input", 0, low=0) else None
    for i, layer in enumerate(w.layers):
        x = block(layer, x, attention, extras[i] if extras else None)
    batch.outcome.shared_keys = attention.keys
    return gemma.lm_head(w, x, batch)


def block(layer: Weights, x: Value, attention: "SharedAttention", extra: Value | None = None) -> Value:
    x += nn.rms_norm(layer.post_attention_norm, attention(layer, nn.rms_norm(layer.attn_norm, x)))
    x += nn.rms_norm(layer.post_ffw_norm, _feed_forward(layer, x))
    if extra:
        x += gated_input(layer, x, extra)
    return x * layer.layer_output_scale.vector(1) if layer.layer_output_scale else x


def _feed_forward(layer: Weights, x: Value) -> Value:
    dense = nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.gelu)
    if not layer.ffn_gate_inp:
        return dense
    c = layer.config
    router = layer.ffn_gate_inp
    routed = nn.unweighted_rms_norm(c, x) * router.vector(x.width, name="scale") / math.sqrt(x.width)
    route = nn.route_by(layer, nn.matmul(router, routed, c.count("expert_count")))
    mixed = nn.experts(layer, nn.rms_norm(layer.pre_ffw_norm_2, x), nn.gelu, route)
    return nn.rms_norm(layer.post_ffw_norm_1, dense) + nn.rms_norm(layer.post_ffw_norm_2, mixed)


class SharedAttention:
    """Attention with KV sharing.

    The last layers compute no keys or values. Each reads the cache of the last layer of its kind (sliding or global)
    that does. A draft starts with the `keys` of its model.
    """

    def __init__(self, w: Weights, batch: Batch, period: int, keys: dict[bool, nn.CachedKeys] | None = None) -> None:
        c = w.config
        self._batch = batch
        self._period = period
        self._ropes = {False: nn.rope(w, batch), True: nn.local_rope(c, batch)}
        self.keys = dict(keys or {})
        # Early files state this count as a real number.
        shared = c.metadata.number(c.key("attention.shared_kv_layers"), 0, low=0, high=len(w.layers))
        nn.require(shared % 1 == 0, f"{c.key('attention.shared_kv_layers')} is {shared:g}, not a whole number")
        nn.require(not shared or batch.holds == "tokens", "its layers share keys, yet it does not generate text")
        self._first_sharing = len(w.layers) - int(shared)

    def __call__(self, layer: Weights, x: Value) -> Value:
        c = layer.config
        is_sliding = layer.config.is_sliding(self._period)
        width = c.count("attention.key_length_swa", c.key_width) if is_sliding else c.key_width
        rope = self._ropes[is_sliding]
        if c.layer < self._first_sharing:
            k = nn.linear(layer.attn_k, x, c.kv_heads * width)
            v = nn.linear(layer.attn_v, x, k.width) if layer.attn_v else k
            k = rope(nn.rms_norm(layer.attn_k_norm, k, width), width)
            v = nn.unweighted_rms_norm(c, v, width)
            spans = is_sliding and self._batch.layout.longest_span > 0  # the full layers are causal within an image too
            self.keys[is_sliding] = nn.write_kv_cache(
                k, v, c.kv_heads, self._batch, c.sliding_window(self._period), spans=spans
            )
        else:
            nn.require(is_sliding in self.keys, f"layer {c.layer} has no earlier layer to take its keys from")
            for unused in (layer.attn_k, layer.attn_v, layer.attn_k_norm):
                unused.discard()
        q = nn.rms_norm(layer.attn_q_norm, nn.linear(layer.attn_q, x, c.heads * width), width)
        return nn.linear(layer.attn_output, nn.attend(rope(q, width), self.keys[is_sliding], scale=1), x.width)


def layer_inputs(w: Weights, x: Value, batch: Batch) -> list[Value]:
    """The per-layer embeddings: a short vector of the token for each layer."""
    width = w.config.count("embedding_length_per_layer_input")
    count = len(w.layers)
    own = nn.embed(w.per_layer_token_embd, batch, count * width) * math.sqrt(width)
    projected = nn.linear(w.per_layer_model_proj, x, count * width) / math.sqrt(x.width)
    return ((own + nn.rms_norm(w.per_layer_proj_norm, projected, width)) / math.sqrt(2)).split(*[width] * count)


def gated_input(layer: Weights, x: Value, extra: Value) -> Value:
    gated = nn.gelu(nn.linear(layer.inp_gate, x, extra.width)) * extra
    return nn.rms_norm(layer.post_norm, nn.linear(layer.proj, gated, x.width))


@converts("gemma4", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    config = model.config
    if config.values.get("use_bidirectional_attention") != "vision":
        config.require(use_bidirectional_attention=None)
    config.assume(head_dim=256, num_kv_shared_layers=0)
    local = {key: config.count(key) for key in ("head_dim", "num_key_value_heads")}
    full = _full_layers(config)
    config.values["head_dim"] = full.count("head_dim")
    describe_sharing(model, period=6)
    is_sliding = model.metadata["attention.sliding_window_pattern"]
    first_sharing = len(is_sliding) - model.metadata["attention.shared_kv_layers"]
    doubles = config.get("use_double_wide_mlp", bool, False)
    heads = full.count("num_key_value_heads", local["num_key_value_heads"])
    model.metadata |= {
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), local["head_dim"]),
        "tokenizer.ggml.model": "gemma4",
        "rope.dimension_count_swa": local["head_dim"],
        "attention.head_count_kv": [local["num_key_value_heads"] if sliding else heads for sliding in is_sliding],
        "feed_forward_length": [
            config.count("intermediate_size") * (1 + (doubles and i >= first_sharing)) for i in range(len(is_sliding))
        ],
    }
    model.rename(r"\.layer_scalar$", ".layer_scalar.weight")
    if config.get("enable_moe_block", bool, False):
        _convert_experts(model)


@converts("gemma4", "Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
def convert_unified(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    model.config.assume(hidden_size_per_layer_input=0, sliding_window=1024)
    convert(model)


def _full_layers(config: JsonConfig) -> JsonConfig:
    """The sizes of the global attention layers.

    Earlier versions of transformers use `global_*` keys, and later ones list the sizes for each layer.
    """
    listed = list(config.get("per_layer_config", dict[str, dict[str, int]], {}).values())
    if any(entry != listed[0] for entry in listed):
        raise UnsupportedError(f"{config.path} has full-attention layers of different sizes, which GGUF cannot hold")
    named = {"head_dim": config.count("global_head_dim", 512)}
    if config.get("attention_k_eq_v", bool, False) and "num_global_key_value_heads" in config:
        named["num_key_value_heads"] = config.count("num_global_key_value_heads")
    if "per_layer_config" in config:
        named = {"head_dim": config.count("head_dim"), **next(iter(listed), {})}
    return JsonConfig(config.path, named)


def _convert_experts(model: Checkpoint) -> None:
    config = model.config
    model.metadata |= {
        "expert_count": config.count("num_experts"),
        "expert_used_count": config.count("top_k_experts"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
    }
    model.rename(r"\.experts\.\w+_proj$", r"\g<0>.weight")
    model.rename(r"^model\.layers\.(\d+)\.router\.scale$", r"blk.\1.ffn_gate_inp.scale")
    model.rename(r"^model\.layers\.(\d+)\.router\.per_expert_scale$", r"blk.\1.ffn_down_exps.scale")


def describe_sharing(model: Checkpoint, period: int) -> None:
    """Write the metadata that Gemma 3n and Gemma 4 have in common."""
    config = model.config
    config.assume(sliding_window=512, rope_theta=1e6)
    gemma.describe(model)
    hugging_face.describe_windows(model, period, listed=True)
    model.metadata["attention.shared_kv_layers"] = config.get("num_kv_shared_layers", Whole)
    model.metadata["embedding_length_per_layer_input"] = config.get("hidden_size_per_layer_input", Whole, 256)
    for name in model.matching(r"\.embed_tokens_per_layer\."):  # The table may lack rows for the media tokens.
        table = model.tensors[name]
        rows = config.count("vocab_size")
        if table.shape[0] < rows:
            model.tensors[name] = LazyTensor((rows, *table.shape[1:]), partial(_padded, table, rows))


def _padded(table: LazyTensor, rows: int) -> Array:
    values = table.load()
    return np.concat([values, np.zeros((rows - len(values), *values.shape[1:]), values.dtype)])


@from_ollama("gemma4")
def translate(file: Translation) -> None:
    file.set_aside("a.", "model.vision_tower.", *VISION)
    if file.metadata.text(TOKENIZER + "model", "") == "llama":
        file.values[TOKENIZER + "model"] = "gemma4"
    file.rename(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")
