"""Decoders with experts and without recurrence."""

from support import vocabularies
from support.variants import LLAMA, LLAMA3, LONG, YARN
from support.variants.dense import GEMMA4, GRANITE, QWEN3

_TWO = LLAMA.but(num_experts_per_tok=2, wide=LLAMA.wide | {"moe_intermediate_size": 256})
_QWEN = _TWO.but(num_experts=4, moe_intermediate_size=32)
_GROUPED = _TWO.but(
    n_routed_experts=8,
    n_group=4,
    topk_group=2,
    moe_intermediate_size=32,
    first_k_dense_replace=1,
    routed_scaling_factor=1.5,
)
_DEEPSEEK = _GROUPED.but(
    model_class="DeepseekV3ForCausalLM",
    num_key_value_heads=4,
    q_lora_rank=32,
    kv_lora_rank=64,
    qk_nope_head_dim=16,
    qk_rope_head_dim=32,
    v_head_dim=16,
    rope_parameters=dict(YARN, mscale=0.7, mscale_all_dim=0.7),
    wide=_TWO.wide | {"q_lora_rank": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "v_head_dim": 64},
    long={"max_position_embeddings": LONG},
)
_DEEPSEEK_V2 = _DEEPSEEK.but(model_class="DeepseekV2ForCausalLM", q_lora_rank=None)
_GPT_OSS = QWEN3.but(
    model_class="GptOssForCausalLM",
    num_local_experts=4,
    num_experts_per_tok=2,
    sliding_window=8,
    rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    # Gates large enough to be clipped.
    adjust=lambda name, values: (
        values * 6 if name.endswith("gate_up_proj") else values / 9 if name.endswith("down_proj") else values
    ),
)
LLAMA4 = QWEN3.but(
    model_class="Llama4ForCausalLM",
    num_hidden_layers=4,
    num_local_experts=16,
    intermediate_size=32,
    intermediate_size_mlp=96,
    interleave_moe_layer_step=2,
    rope_parameters=LLAMA3,
    wide=QWEN3.wide | {"intermediate_size": 256, "intermediate_size_mlp": 512},
)


def _decoder(config, norms, matrices):
    """The shapes of a model with Llama's attention, and in each layer these norms and other matrices."""
    width = config["hidden_size"]
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {f"self_attn.{name}_proj": (rows, width) for name, rows in zip("qkvo", (width, keys, keys, width))}
    layer |= dict.fromkeys(norms, (width,)) | matrices
    shapes = {
        f"model.layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()
    }
    shapes |= {"model.norm": (width,), **dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabularies.SIZE, width))}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _gated(prefix, names, inner, width):
    return dict(zip((f"{prefix}.{name}" for name in names), [(inner, width), (inner, width), (width, inner)]))


def _experts(router, names, inner, width):
    each = [_gated(f"block_sparse_moe.experts.{i}", names, inner, width) for i in range(4)]
    return {f"block_sparse_moe.{router}": (4, width)} | {name: shape for one in each for name, shape in one.items()}


def _grok(config):
    width = config["hidden_size"]
    dense = config["intermediate_size"]
    matrices = _experts("gate", ("w1", "w3", "w2"), config.get("moe_intermediate_size", dense), width)
    if config.get("residual_moe"):
        matrices |= _gated("mlp", ("gate_proj", "up_proj", "down_proj"), dense, width)
    return _decoder(config, ["pre_attn_norm", "post_attn_norm", "pre_moe_norm", "post_moe_norm"], matrices)


def _deepseek_ocr(config):
    width = config["hidden_size"]
    names = ("gate_proj", "up_proj", "down_proj")
    matrices = {"mlp.gate": (4, width)} | _gated("mlp.shared_experts", names, 64, width)
    for i in range(4):
        matrices |= _gated(f"mlp.experts.{i}", names, 32, width)
    return _decoder(config, ["input_layernorm", "post_attention_layernorm"], matrices)


def _smallthinker(config):
    matrices = _experts("primary_router", ("gate", "up", "down"), config["moe_ffn_hidden_size"], config["hidden_size"])
    return _decoder(config, ["input_layernorm", "post_attention_layernorm"], matrices)


_GROK = _TWO.but(
    model_class="GrokForCausalLM",
    vocabulary=vocabularies.llama,
    shapes=_grok,
    num_local_experts=4,
    embedding_multiplier_scale=6.0,
    output_multiplier_scale=0.6,
    attn_logit_softcapping=2.0,
)
_GROK_YARN = {
    "rope_type": "original",
    "scaling_factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 100.0,
}
_SMALLTHINKER = LLAMA.but(
    model_class="SmallThinkerForCausalLM",
    shapes=_smallthinker,
    moe_ffn_hidden_size=32,
    moe_num_primary_experts=4,
    moe_num_active_primary_experts=2,
    wide=LLAMA.wide | {"moe_ffn_hidden_size": 256},
)
OCR_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2}
_ALONE = {"oracle": "llama.cpp", "departure": "transformers has no class for it."}

VARIANTS = {
    "mixtral": _TWO.but(model_class="MixtralForCausalLM", num_local_experts=4, tests="family"),
    "qwen2moe": _QWEN.but(
        model_class="Qwen2MoeForCausalLM",
        shared_expert_intermediate_size=64,
        wide=_QWEN.wide | {"shared_expert_intermediate_size": 256},
        tests="family",
    ),
    "qwen3moe": _QWEN.but(model_class="Qwen3MoeForCausalLM", norm_topk_prob=True, tests="family"),
    "gpt-oss": _GPT_OSS.but(tests="family"),
    "gpt-oss-yarn": _GPT_OSS.but(
        rope_parameters=dict(YARN, truncate=False),
        oracle="transformers",
        departure="llama.cpp rounds the ends of YaRN's ramp.",
    ),
    "llama4": LLAMA4.but(tests="family"),
    "llama4-chunks": LLAMA4.but(
        attention_chunk_size=12,
        floor_scale=8,
        tests="family",
        oracle="transformers",
        departure="llama.cpp fixes the length of chunks at 8192.",
    ),
    "deepseek2": _DEEPSEEK.but(tests="engine"),
    "deepseek-v2-lite": _DEEPSEEK_V2.but(n_group=1, topk_group=1),
    "deepseek-v2": _DEEPSEEK_V2.but(
        topk_method="group_limited_greedy",
        num_experts_per_tok=3,
        oracle="transformers",
        departure="llama.cpp ranks V2's groups of experts by their best two, as for V3, not by their best.",
    ),
    "glm4moe": _GROUPED.but(
        model_class="Glm4MoeForCausalLM", use_qk_norm=True, n_group=1, topk_group=1, tests="family"
    ),
    "granitemoe": GRANITE.but(
        model_class="GraniteMoeForCausalLM", num_local_experts=4, num_experts_per_tok=2, tests="family"
    ),
    "gemma4-experts": GEMMA4.but(
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
    "deepseek-ocr": LLAMA.but(
        model_class="DeepseekOCRForCausalLM",
        shapes=_deepseek_ocr,
        **OCR_EXPERTS,
        first_k_dense_replace=0,
        num_key_value_heads=4,
        oracle="llama.cpp",
        departure="transformers has no class for it. With images, its Unlimited-OCR is the oracle.",
    ),
    "grok-1": _GROK.but(**_ALONE),
    "grok-2": _GROK.but(
        residual_moe=True,
        moe_intermediate_size=32,
        final_logit_softcapping=3.0,
        **_GROK_YARN,
        extrapolation_factor=1.0,
        attn_factor=1.0,
        beta_fast=8.0,
        beta_slow=1.0,
        tests="family",
        **_ALONE,
    ),
    "smallthinker": _SMALLTHINKER.but(**_ALONE),
    "smallthinker-window": _SMALLTHINKER.but(
        moe_primary_router_apply_softmax=True,
        sliding_window_layout=[0, 1],
        rope_layout=[0, 1],
        sliding_window_size=4096,
        tests="family",
        **_ALONE,
    ),
}
