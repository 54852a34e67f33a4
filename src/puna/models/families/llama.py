"""Llama, and the models that share its layout, such as Mistral, Mixtral and SmolLM."""

from puna import nn
from puna.models import hugging_face, rope_settings
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Real
from puna.nn import Batch, Config, Value, Weights


@family("llama")
@family("mistral3")
def llama(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, interleaved=True)
    attention_temperature = nn.attention_temperature(c, batch)
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        x += nn.self_attention(
            layer,
            normed,
            batch,
            rope,
            window=layer.config.sliding_window(),
            attention_temperature=attention_temperature,
        )
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    return nn.lm_head(w, x, batch)


@converts("llama", "LlamaForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)


@converts("llama", "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
def convert_smolvlm(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    model.config.require(model_type="llama")
    model.config.assume(hidden_size=4096, num_attention_heads=32, intermediate_size=11008, num_hidden_layers=32)
    convert(model)


@converts("llama", "MistralForCausalLM", "MinistralForCausalLM")
def convert_mistral(model: Checkpoint) -> None:
    convert(model)
    hugging_face.describe_windows(model)


@converts("llama", "MixtralForCausalLM")
def convert_mixtral(model: Checkpoint) -> None:
    model.config.assume(rope_theta=1e6, rms_norm_eps=1e-5)
    convert_mistral(model)
    hugging_face.gather_experts(model, model.config.count("num_local_experts"))


@converts("mistral3", "Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
def convert_mistral3(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    convert_mistral(model)
    if rate := rope_settings.section(model.config).get("llama_4_scaling_beta", Real, 0):
        model.metadata["attention.temperature_scale"] = rate
