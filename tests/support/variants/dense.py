"""Decoders without experts or recurrence."""

from support import vocabularies
from support.variants import LLAMA, LLAMA3, LONG, YARN, Variant

_GEMMA2 = LLAMA.but(
    model_class="Gemma2ForCausalLM",
    vocabulary=vocabularies.gemma,
    num_hidden_layers=4,
    head_dim=32,
    query_pre_attn_scalar=32,
    sliding_window=8,
    attn_logit_softcapping=2.0,
    final_logit_softcapping=3.0,
    wide=LLAMA.wide | {"head_dim": 64, "query_pre_attn_scalar": 64},
    long={"max_position_embeddings": LONG, "sliding_window": 70},
)
_WIDE_HEADS = LLAMA.wide | {"head_dim": 64}
_WINDOW = "llama.cpp ignores the sliding window."
_MINISTRAL3 = dict(YARN, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
QWEN3 = LLAMA.but(model_class="Qwen3ForCausalLM", head_dim=32, wide=_WIDE_HEADS)
_GEMMA = QWEN3.but(model_class="GemmaForCausalLM", vocabulary=vocabularies.gemma)
GEMMA3 = _GEMMA.but(
    model_class="Gemma3ForCausalLM",
    num_hidden_layers=6,
    sliding_window=8,
    query_pre_attn_scalar=24,
    rope_parameters={
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    },
)
_SHARING = _GEMMA.but(
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    sliding_window=8,
    num_kv_shared_layers=2,
    vocab_size_per_layer_input=vocabularies.SIZE,
    hidden_size_per_layer_input=32,
    final_logit_softcapping=3.0,
    wide=_WIDE_HEADS | {"hidden_size_per_layer_input": 256},
    # These families do not scale their scores, so trained queries are small.
    adjust=lambda name, values: values / 4 if "q_norm" in name else values,
)
_GEMMA3N = _SHARING.but(
    model_class="Gemma3nForCausalLM",
    activation_sparsity_pattern=[0.7, 0.0, 0.0, 0.0],
    adjust=lambda name, values: values * 30 if "modality_router" in name else _SHARING.adjust(name, values),
)
GEMMA4 = _SHARING.but(model_class="Gemma4ForCausalLM", global_head_dim=64, use_double_wide_mlp=True)
_PHI3 = LLAMA.but(model_class="Phi3ForCausalLM", vocabulary=vocabularies.llama)
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]}
GRANITE = LLAMA.but(
    model_class="GraniteForCausalLM",
    embedding_multiplier=6.0,
    attention_multiplier=0.2,
    residual_multiplier=0.7,
    logits_scaling=1.5,
)
_GPT2 = Variant(
    "GPT2LMHeadModel",
    vocabularies.byte_level,
    {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 256},
    wide={"n_embd": 256, "n_inner": 512},
)

VARIANTS = {
    "llama": LLAMA.but(tests="engine", real="HuggingFaceTB/SmolLM2-135M-Instruct"),
    "llama-tied": LLAMA.but(tie_word_embeddings=True, vocabulary=vocabularies.llama),
    "llama-biases": LLAMA.but(attention_bias=True, mlp_bias=True, head_dim=32, wide=LLAMA.wide | {"head_dim": 64}),
    "llama-linear": LLAMA.but(rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}),
    "llama-llama3": LLAMA.but(rope_parameters=LLAMA3),
    "llama-yarn": LLAMA.but(rope_parameters=YARN),
    "llama-yarn-tuned": LLAMA.but(
        rope_parameters=dict(YARN, beta_fast=4.0, beta_slow=2.0, attention_factor=1.3),
        oracle="transformers",
        departure="llama.cpp ignores YaRN's finer settings.",
    ),
    "mistral": LLAMA.but(model_class="MistralForCausalLM", vocabulary=vocabularies.llama),
    "mistral-window": LLAMA.but(
        model_class="MistralForCausalLM", sliding_window=8, oracle="transformers", departure=_WINDOW
    ),
    "mistral3": QWEN3.but(model_class="Ministral3ForCausalLM", rope_parameters=_MINISTRAL3, tests="family"),
    "qwen2": LLAMA.but(model_class="Qwen2ForCausalLM", tests="family"),
    "qwen3": QWEN3.but(tests="family"),
    "gemma": _GEMMA.but(tests="family"),
    "gemma3": GEMMA3.but(tests="family"),
    "gemma3n": _GEMMA3N.but(
        tests="family", oracle="transformers", departure="llama.cpp fixes the sizes of the published models."
    ),
    "gemma4": GEMMA4.but(tests="family"),
    "phi3": _PHI3.but(
        rope_parameters=_LONGROPE,
        partial_rotary_factor=0.5,
        original_max_position_embeddings=32,
        wide=LLAMA.wide | {"num_attention_heads": 16},
        idle="rope_factors_short",
        tests="family",
    ),
    "phi3-window": _PHI3.but(sliding_window=8, oracle="transformers", departure=_WINDOW),
    "olmo2": LLAMA.but(model_class="Olmo2ForCausalLM"),
    "olmo3": LLAMA.but(
        model_class="Olmo3ForCausalLM",
        num_hidden_layers=4,
        sliding_window=8,
        rope_parameters={"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": YARN},
        tests="family",
    ),
    "smollm3": LLAMA.but(model_class="SmolLM3ForCausalLM", num_hidden_layers=4, tests="family"),
    "granite": GRANITE.but(tests="family"),
    "seed_oss": QWEN3.but(model_class="SeedOssForCausalLM", tests="family"),
    "chatglm": LLAMA.but(model_class="GlmForCausalLM", head_dim=16, wide=_WIDE_HEADS, tests="family"),
    "glm4": QWEN3.but(model_class="Glm4ForCausalLM", tests="family"),
    "gpt2": _GPT2.but(tests="family", real="openai-community/gpt2"),
    "gemma2": _GEMMA2.but(tests="engine"),
    "gemma2-scaled": _GEMMA2.but(query_pre_attn_scalar=12, wide=LLAMA.wide | {"head_dim": 64}),
}
