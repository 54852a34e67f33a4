"""Grok 1 and 2: soft caps, norms on both sides of each block, and in Grok 2 a dense MLP beside the experts.

It follows llama.cpp, which applies neither the router's soft cap nor the temperature that Grok 2's files state.
"""

import math

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Real
from puna.nn import Batch, Config, Value, Weights


@family("grok")
def grok(w: Weights, c: Config, batch: Batch) -> Value:
    # The defaults are Grok 1's, whose early files state none of these.
    x = nn.embed(w.token_embd, batch) * c.positive("embedding_scale", math.sqrt(6144))
    scale = c.positive("attention.output_scale", 128**-0.5)
    softcap = c.positive("attn_logit_softcapping", 30)
    rope = nn.rope(w.assuming({"rope.scaling.yarn_beta_fast": 8.0}), batch, magnitude=1 + nn.yarn_growth(c))
    for layer in w.layers:
        attended = nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope, scale=scale, softcap=softcap)
        x += nn.rms_norm(layer.attn_output_norm, attended)
        normed = nn.rms_norm(layer.ffn_norm, x)
        ffn_output = nn.experts(layer, normed, nn.gelu)
        if layer.ffn_up:
            ffn_output = (ffn_output + nn.gated_mlp(layer, normed, nn.gelu)) / math.sqrt(2)
        x += nn.rms_norm(layer.layer_output_norm or layer.post_ffw_norm, ffn_output)
    scale = c.positive("logit_scale", 3**-0.5)
    cap = c.positive("final_logit_softcapping", None)
    return nn.lm_head(w, x, batch, lambda logits: nn.softcap(logits * scale, cap))


@converts("grok", "GrokForCausalLM", "Grok1ForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(tie_word_embeddings=True, rms_norm_eps=1e-5)
    if config.values.get("rope_type") in ("yarn", "original"):
        config.values |= {"rope_type": "yarn", "factor": config.real("scaling_factor")}
    hugging_face.describe_decoder(model)
    model.metadata |= {
        "embedding_scale": config.real("embedding_multiplier_scale"),
        "logit_scale": config.real("output_multiplier_scale"),
        "attention.output_scale": config.real("attn_output_multiplier", model.metadata["attention.key_length"] ** -0.5),
        "attn_logit_softcapping": config.real("attn_logit_softcapping", 30),
        "final_logit_softcapping": float(config.get("final_logit_softcapping", Real, 0)),
        "expert_feed_forward_length": config.count("moe_intermediate_size", config.count("intermediate_size")),
    }
    for theirs, ours in {"linear": "w1", "linear_1": "w2", "linear_v": "w3"}.items():  # Grok 1's names.
        pattern = rf"^transformer\.decoder_layer\.(\d+)\.moe\.(\d+)\.{theirs}\."
        model.rename(pattern, rf"model.layers.\1.block_sparse_moe.experts.\2.{ours}.")
    hugging_face.gather_experts(model, config.count("num_local_experts"))
