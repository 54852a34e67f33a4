"""Decoders without experts or recurrence."""

from support import vocabularies
from support.variants import LLAMA, LLAMA3, LONG, YARN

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

VARIANTS = {
    "llama": LLAMA.but(tests="engine"),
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
    "gemma2": _GEMMA2.but(tests="engine"),
    "gemma2-scaled": _GEMMA2.but(query_pre_attn_scalar=12, wide=LLAMA.wide | {"head_dim": 64}),
}
