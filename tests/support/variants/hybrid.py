"""Decoders with both recurrent and attention layers."""

from support.variants import LLAMA, LONG

_QWEN3NEXT = LLAMA.but(
    model_class="Qwen3NextForCausalLM",
    num_hidden_layers=4,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=64,
    wide=LLAMA.wide
    | {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    long={"max_position_embeddings": LONG},
)
_GRANITE = LLAMA.but(
    model_class="GraniteMoeHybridForCausalLM",
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    mamba_n_heads=8,
    mamba_n_groups=2,
    mamba_d_state=16,
    mamba_chunk_size=16,
    num_local_experts=4,
    num_experts_per_tok=2,
    shared_intermediate_size=64,
    embedding_multiplier=6.0,
    attention_multiplier=0.2,
    residual_multiplier=0.7,
    logits_scaling=1.5,
    tie_word_embeddings=True,
    wide=LLAMA.wide | {"shared_intermediate_size": 256},
)

VARIANTS = {
    "qwen3next": _QWEN3NEXT.but(tests="engine"),
    "granitehybrid": _GRANITE.but(tests="engine"),
    "granitehybrid-dense": _GRANITE.but(
        num_local_experts=0, num_experts_per_tok=0, mamba_n_groups=1, position_embedding_type="rope"
    ),
}
