"""Llama, and the models that share its layout, such as Mistral, Mixtral and SmolLM."""

from puna import nn
from puna.errors import UnsupportedError
from puna.models import hugging_face, rope_settings
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import VISION, Translation
from puna.models.registry import converts, family, from_ollama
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


@from_ollama("llama")
def translate(file: Translation) -> None:
    if "blk.0.ffn_up.0.weight" in file.tensors:
        raise UnsupportedError(
            "this file has a tensor for each expert, as Mixtral's had until April 2024; pull or download a newer one"
        )


@from_ollama("mistral3")
def translate_mistral3(file: Translation) -> None:
    if file.set_aside(*VISION) or file.has(
        "rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"
    ):
        file.alias_yarn_betas()
        file.alias("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier")
        file.alias("rope.scaling_beta", "attention.temperature_scale")
        file.default_pretokenizer("tekken")
