"""Decoders with RoPE and layer norms."""

from support import vocabularies
from support.variants import LLAMA, Variant

_STARCODER2 = LLAMA.but(model_class="Starcoder2ForCausalLM")
_COMMAND_R = LLAMA.but(model_class="CohereForCausalLM", logit_scale=0.5)
_STABLELM = LLAMA.but(model_class="StableLmForCausalLM")
_FALCON = Variant(
    "FalconForCausalLM",
    vocabularies.byte_level,
    {
        "hidden_size": 64,
        "ffn_hidden_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
    },
    wide={"hidden_size": 256, "ffn_hidden_size": 512},
)

VARIANTS = {
    "phi2": LLAMA.but(model_class="PhiForCausalLM", tests="family"),
    "starcoder2": _STARCODER2.but(tests="family"),
    "starcoder2-window": _STARCODER2.but(
        sliding_window=8, oracle="transformers", departure="llama.cpp ignores the sliding window."
    ),
    "command-r": _COMMAND_R.but(tests="family"),
    "command-r-plus": _COMMAND_R.but(
        use_qk_norm=True, oracle="transformers", departure="llama.cpp norms heads only in models of 64 layers or more."
    ),
    "cohere2": _COMMAND_R.but(model_class="Cohere2ForCausalLM", num_hidden_layers=4, sliding_window=8, tests="family"),
    "stablelm": _STABLELM.but(use_qkv_bias=True, tests="family"),
    "stablelm-parallel": _STABLELM.but(qk_layernorm=True, use_parallel_residual=True),
    "falcon": _FALCON.but(tests="family"),
    "falcon-grouped": _FALCON.but(new_decoder_architecture=True, num_kv_heads=2),
}
