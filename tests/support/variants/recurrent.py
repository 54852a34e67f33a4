"""The Mambas, and the hybrids of attention with Mamba, delta nets or convolutions. Equal sizes share kernels."""

from support import vocabularies
from support.variants import LLAMA, LONG, Variant

_MAMBA = Variant(
    "MambaForCausalLM",
    vocabularies.byte_level,
    {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 16, "time_step_rank": 32},
    wide={"hidden_size": 256},
)
_MAMBA2 = _MAMBA.but(
    model_class="Mamba2ForCausalLM",
    num_heads=8,
    head_dim=16,
    n_groups=2,
    chunk_size=16,
    wide={"hidden_size": 256, "head_dim": 64},
)
_HYBRID = LLAMA.but(mamba_n_heads=8, mamba_n_groups=2, mamba_d_state=16, mamba_chunk_size=16)
_JAMBA = LLAMA.but(
    model_class="JambaForCausalLM",
    vocabulary=vocabularies.llama,
    attn_layer_period=2,
    attn_layer_offset=1,
    expert_layer_offset=0,
    num_experts=4,
    mamba_dt_rank=32,
    use_mamba_kernels=False,
)
_FALCON_H1 = _HYBRID.but(
    model_class="FalconH1ForCausalLM",
    head_dim=16,
    mamba_d_ssm=128,
    mamba_rms_norm=True,
    mamba_norm_before_gate=False,
    embedding_multiplier=5.0,
    lm_head_multiplier=0.4,
    attention_in_multiplier=0.9,
    attention_out_multiplier=0.8,
    key_multiplier=0.7,
    ssm_in_multiplier=1.2,
    ssm_out_multiplier=0.6,
    mlp_multipliers=[1.3, 0.5],
    ssm_multipliers=[0.7, 0.8, 1.4, 1.2, 0.9],
    wide=LLAMA.wide | {"head_dim": 64, "mamba_d_ssm": 512},
)
_NEMOTRON_H = LLAMA.but(
    model_class="NemotronHForCausalLM",
    num_hidden_layers=3,
    hybrid_override_pattern="M*-",
    head_dim=16,
    mamba_num_heads=8,
    mamba_head_dim=16,
    n_groups=2,
    ssm_state_size=16,
    chunk_size=16,
    use_mamba_kernels=False,
    wide=LLAMA.wide | {"head_dim": 64, "mamba_head_dim": 64},
)
_NEMOTRON_H_MOE = _NEMOTRON_H.but(
    architecture="nemotron_h_moe",
    hybrid_override_pattern="ME*",
    n_routed_experts=8,
    moe_intermediate_size=32,
    moe_shared_expert_intermediate_size=64,
    routed_scaling_factor=1.5,
    wide=_NEMOTRON_H.wide
    | {"n_routed_experts": 4}  # among more, rounding so often changes the route that it hides all else
    | dict.fromkeys(["moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"], 256),
)
_LFM2 = LLAMA.but(model_class="Lfm2ForCausalLM", layer_types=["conv", "full_attention"])
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = LLAMA.but(
    model_class="Qwen3_5ForCausalLM",
    layer_types=["linear_attention", "full_attention"],
    full_attention_interval=2,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
    wide=LLAMA.wide | {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
)
_KIMI_LINEAR = LLAMA.but(
    model_class="KimiLinearForCausalLM",
    num_key_value_heads=4,
    linear_attn_config={
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
    },
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=32,
    v_head_dim=16,
    first_k_dense_replace=1,
    **_EXPERTS,
    long={"max_position_embeddings": LONG},
)
_KIMI_WIDE = {"linear_attn_config": _KIMI_LINEAR.config["linear_attn_config"] | {"head_dim": 64}, "v_head_dim": 64}

VARIANTS = {
    "mamba": _MAMBA.but(tests="family"),
    "falcon-mamba": _MAMBA.but(model_class="FalconMambaForCausalLM", tie_word_embeddings=False),
    "mamba2": _MAMBA2.but(tests="family"),
    "bamba": _HYBRID.but(model_class="BambaForCausalLM", attn_layer_indices=[1], tests="family"),
    "jamba": _JAMBA.but(tests="family"),
    "jamba-dense": _JAMBA.but(num_experts=1, num_experts_per_tok=1),
    "falcon-h1": _FALCON_H1.but(tests="family"),
    "falcon-h1-tied": _FALCON_H1.but(tie_word_embeddings=True, mamba_rms_norm=False),
    "nemotron_h": _NEMOTRON_H.but(tests="family"),
    "nemotron_h_moe": _NEMOTRON_H_MOE.but(norm_topk_prob=False),
    "nemotron_h_moe-latent": _NEMOTRON_H_MOE.but(moe_latent_size=32, tests="family"),
    "lfm2": _LFM2.but(
        block_multiple_of=32, intermediate_size=140, wide=LLAMA.wide | {"intermediate_size": 768}, tests="family"
    ),
    "lfm2moe": _LFM2.but(
        model_class="Lfm2MoeForCausalLM",
        num_dense_layers=1,
        **_EXPERTS,
        wide=LLAMA.wide | {"moe_intermediate_size": 256},
        tests="family",
    ),
    "qwen35": _QWEN35.but(tests="family"),
    "qwen35moe": _QWEN35.but(
        model_class="Qwen3_5MoeForCausalLM",
        shared_expert_intermediate_size=64,
        **_EXPERTS,
        wide=_QWEN35.wide | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
        tests="family",
    ),
    "kimi-linear": _KIMI_LINEAR.but(wide=LLAMA.wide | _KIMI_WIDE | {"moe_intermediate_size": 256}, tests="family"),
}
