"""Masked diffusion models. transformers has no classes for them."""

from support.variants import LLAMA

MASK = 511


def _shapes(config, layer, start="model.layers", ends=("model.embed_tokens", "model.norm", "lm_head")):
    table = config["vocab_size"], config["hidden_size"]
    shapes = {f"{name}.weight": shape for name, shape in zip(ends, (table, table[1:], table))}
    return shapes | {f"{start}.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}


def _layer(config, names):
    """Two norms, attention and a gated layer, under these names."""
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    attention = [(width, width), (width // 2, width), (width // 2, width), (width, width)]
    shapes = [(width,), (width,), *attention, (inner, width), (inner, width), (width, inner)]
    return {f"{name}.weight": shape for name, shape in zip(names, shapes)}


_ATTENTION = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{name}_proj" for name in "qkvo")]
_GATED = ["gate_proj", "up_proj", "down_proj"]
LLADA_LAYER = ["attn_norm", "ff_norm", "q_proj", "k_proj", "v_proj", "attn_out", "ff_proj", "up_proj", "ff_out"]
LLAMA_LAYER = [*_ATTENTION, *(f"mlp.{name}" for name in _GATED)]


def _dream(config):
    layer = _layer(config, LLAMA_LAYER)
    biases = {f"self_attn.{name}_proj.bias": layer[f"self_attn.{name}_proj.weight"][:1] for name in "qkv"}
    return _shapes(config, layer | biases)


def _llada(config):
    sizes = config | {"hidden_size": config["d_model"], "intermediate_size": config["mlp_hidden_size"]}
    ends = [f"model.transformer.{name}" for name in ("wte", "ln_f", "ff_out")]
    return _shapes(sizes, _layer(sizes, LLADA_LAYER), "model.transformer.blocks", ends)


def _llada_moe(config):
    width = config["hidden_size"]
    sizes = config | {"intermediate_size": config["expert_intermediate_size"]}
    layer = {f"self_attn.{name}_norm.weight": (width // 4,) for name in "qk"} | {"mlp.gate.weight": (4, width)}
    for expert in range(4):
        layer |= _layer(sizes, [*_ATTENTION, *(f"mlp.experts.{expert}.{name}" for name in _GATED)])
    return _shapes(config, layer)


def _variant(model_class, shapes, **changes):
    why = "transformers has no class for it; a test also runs its layers in a class that has the same."
    return LLAMA.but(
        model_class=model_class,
        shapes=shapes,
        mask_token_id=MASK,
        rope_theta=500.0,
        oracle="llama.cpp",
        departure=why,
        tests="family",
        **changes,
    )


VARIANTS = {
    "dream": _variant("DreamModel", _dream),
    "llada": _variant(
        "LLaDAModelLM",
        _llada,
        config={"d_model": 64, "mlp_hidden_size": 96, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
        | {"max_sequence_length": 256, "rms_norm_eps": 1e-5, "rope_theta": 500.0, "mask_token_id": MASK},
        wide={"d_model": 256, "mlp_hidden_size": 512},
    ),
    "llada-moe": _variant(
        "LLaDAMoEModel",
        _llada_moe,
        num_experts=4,
        num_experts_per_tok=2,
        expert_intermediate_size=32,
        wide=LLAMA.wide | {"expert_intermediate_size": 256},
    ),
}
