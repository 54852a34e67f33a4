"""GLM-4 and the MoE GLM-4.5. RoPE applies to half of each head.

From 2025 on, GLM-4 has norms on both sides of each block.
"""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import TOKENIZER, VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights


@family("chatglm")
def chatglm(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, interleaved=True)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.fused_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    return nn.lm_head(w, x, batch)


@family("glm4")
def glm4(w: Weights, c: Config, batch: Batch) -> Value:
    # Files of the vision models have their rows permuted for NeoX-style (not interleaved) RoPE.
    rope = nn.rope(w, batch, interleaved=c.key("rope.dimension_sections") not in c.metadata)
    x = nn.embed(w.token_embd, batch)
    for layer in w.layers:
        attended = nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.rms_norm(layer.post_attention_norm, attended)
        mlp = nn.gated_mlp if layer.ffn_gate else nn.fused_mlp  # Ollama stores the gate separately
        x += nn.rms_norm(layer.post_ffw_norm, mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu))
    return nn.lm_head(w, x, batch)


@family("glm4moe")
def glm4moe(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.feed_forward(layer, nn.rms_norm(layer.post_attention_norm, x), nn.silu, nn.SIGMOID, normalized=False)
    return nn.lm_head(w, x, batch)


@converts("chatglm", "GlmForCausalLM")
@converts("glm4", "Glm4ForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(partial_rotary_factor=0.5)
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)


@converts("glm4moe", "Glm4MoeForCausalLM")
def convert_experts(model: Checkpoint) -> None:
    model.config.assume(norm_topk_prob=True, first_k_dense_replace=1, n_shared_experts=1)
    convert(model)
    hugging_face.describe_deepseek_experts(model, nn.SIGMOID)


@from_ollama("glmocr")
def translate_glm_ocr(file: Translation) -> None:
    file.rename_architecture("glm4")
    file.set_aside(*VISION)
    file.pad_rope_sections("rope.mrope_section")
    file.values[TOKENIZER + "pre"] = "chatglm-bpe"
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.post_attn_norm\.", ".post_attention_norm.")
    file.rename(r"\.post_ffn_norm\.", ".post_ffw_norm.")
