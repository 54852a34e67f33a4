"""DeepSeek V2 and V3, and models built like them, such as Kimi K2: MLA and a fine-grained MoE."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Change, Checkpoint
from puna.models.ollama import TOKENIZER, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights


@family("deepseek2")
def deepseek2(w: Weights, c: Config, batch: Batch) -> Value:
    # Here YaRN's mscale applies to whole heads, not only to the RoPE dimensions. This family's GGUF key holds a tenth
    # of `mscale_all_dim`.
    rate = 10 * c.positive("rope.scaling.yarn_log_multiplier", 0)
    magnitude = 1 if rate and not c.positive("rope.scaling.yarn_attn_factor", 0) else None
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, interleaved=True, magnitude=magnitude)
    attention_temperature = nn.attention_temperature(c, batch) * (1 + rate * nn.yarn_growth(c)) ** 2
    for layer in w.layers:
        x += nn.latent_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope, attention_temperature)
        gating = nn.SIGMOID if "bias" in layer.exp_probs_b else nn.SOFTMAX
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu, gating, normalized=False)
    return nn.lm_head(w, x, batch)


@converts("deepseek2", "DeepseekV2ForCausalLM")
def convert_v2(model: Checkpoint) -> None:
    model.config.assume(first_k_dense_replace=0, n_shared_experts=2)
    model.config.require(norm_topk_prob=False, scoring_func="softmax")
    _convert_attention(model)
    hugging_face.describe_deepseek_experts(
        model, nn.SOFTMAX, model.config.get("topk_method", str, "greedy") != "greedy"
    )


@converts("deepseek2", "DeepseekV3ForCausalLM")
def convert_v3(model: Checkpoint) -> None:
    model.config.assume(first_k_dense_replace=3, n_shared_experts=1, n_group=8, topk_group=4)
    model.config.assume(norm_topk_prob=True, routed_scaling_factor=2.5)
    model.config.require(scoring_func="sigmoid")
    _convert_attention(model)
    hugging_face.describe_deepseek_experts(model, nn.SIGMOID)


def _convert_attention(model: Checkpoint) -> None:
    config = model.config
    config.require(hidden_act="silu", rope_interleave=True, moe_layer_freq=1)
    heads = config.count("num_attention_heads")
    rank = config.count("kv_lora_rank")
    nope_width = config.count("qk_nope_head_dim")
    rope_width = config.count("qk_rope_head_dim")
    config.values["head_dim"] = rope_width  # RoPE applies to all of these dimensions.
    hugging_face.describe_decoder(model)
    if (key := "rope.scaling.yarn_log_multiplier") in model.metadata:
        model.metadata[key] /= 10
    model.metadata |= {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rope_width,
        "attention.value_length": rank,
        "attention.key_length_mla": nope_width + rope_width,
        "attention.value_length_mla": config.count("v_head_dim"),
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": config.get("q_lora_rank", Whole, 0),
    }
    parts: dict[str, Change] = {
        "k_b_proj": lambda rows: rows.reshape(heads, -1, rank)[:, :nope_width].swapaxes(1, 2),
        "v_b_proj": lambda rows: rows.reshape(heads, -1, rank)[:, nope_width:],
    }
    model.split("kv_b_proj", parts)


@from_ollama("glm4moelite")
def translate_glm4_moe_lite(file: Translation) -> None:
    file.rename_architecture("deepseek2")
    head = file.count("attention.key_length")
    latent = file.count("attention.kv_lora_rank")
    lengths = {"key_length_mla": head, "value_length_mla": head, "value_length": latent, "head_count_kv": 1}
    for name, value in (lengths | {"key_length": latent + file.count("rope.dimension_count")}).items():
        file.set(f"attention.{name}", value)
    file.default("expert_group_count", 1)
    file.default("expert_group_used_count", 1)
    file.values[TOKENIZER + "pre"] = "glm4"
