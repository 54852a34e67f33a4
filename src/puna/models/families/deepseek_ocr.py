"""DeepSeek-OCR's language model: DeepSeek V2's experts, with plain attention."""

from puna import nn
from puna.errors import UnsupportedError
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights


@family("deepseek2-ocr")
def deepseek_ocr(w: Weights, c: Config, batch: Batch) -> Value:
    if c.window:
        raise UnsupportedError("puna lacks the window over replies that Unlimited-OCR has; use DeepSeek-OCR")
    # llama.cpp's files state a RoPE dimension of zero, although RoPE applies to the whole head.
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w.overriding({"rope.dimension_count": c.key_width}), batch)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu, normalized=False)
    return nn.lm_head(w, x, batch)


@converts("deepseek2-ocr", "DeepseekOCRForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.values |= config.section("language_config").values
    config.require(use_mla=False, hidden_act="silu", scoring_func="softmax", topk_method="greedy", moe_layer_freq=1)
    model.drop(r"^model\.(sam_model\.|vision_model\.|projector\.|image_newline$|view_seperator$)")
    hugging_face.describe_decoder(model)
    hugging_face.describe_deepseek_experts(model, nn.SOFTMAX, grouped=False)
    model.metadata["tokenizer.chat_template"] = "{% for message in messages %}{{ message.content }}{% endfor %}"


@from_ollama("deepseekocr")
def translate(file: Translation) -> None:
    file.set_aside("s.", *VISION)
    file.rename_architecture("deepseek2-ocr")
    file.default("attention.layer_norm_rms_epsilon", 1e-6)
    file.default_pretokenizer("deepseek-v3")
