"""Qwen's vision models, tested on text alone."""

from support import vocabularies
from support.variants import LLAMA, Variant

TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 4, "out_hidden_size": 64}
TOWER3 = TOWER | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def text_config(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    tokens = {"vocab_size": vocabularies.SIZE, "bos_token_id": 0, "eos_token_id": 2}
    return LLAMA.config | tokens | {"rope_parameters": rope} | more


def _variant(model_class, text, tower):
    return Variant(model_class, vocabularies.byte_level, {"text_config": text, "vision_config": tower})


VARIANTS = {
    "qwen2vl": _variant(
        "Qwen2_5_VLForConditionalGeneration", text_config([2, 3, 3]), TOWER | {"fullatt_block_indexes": [1]}
    ),
    "qwen3vl": _variant("Qwen3VLForConditionalGeneration", text_config([6, 5, 5], head_dim=32), TOWER3),
    "qwen3vlmoe": _variant(
        "Qwen3VLMoeForConditionalGeneration", text_config([6, 5, 5], head_dim=32, **EXPERTS), TOWER3
    ),
}
