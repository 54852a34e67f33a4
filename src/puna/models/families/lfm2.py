"""LFM2: short gated convolutions beside attention, with or without experts."""

from puna import nn
from puna.models import hugging_face, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import TOKENIZER, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights, recurrent


@family("lfm2")
@family("lfm2moe")
def lfm2(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    window = c.count("attention.sliding_window", 0, low=0) or None
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        if layer.config.kv_heads:
            x += nn.self_attention(layer, normed, batch, rope, window=window)
        else:
            x += _short_convolution(layer.shortconv, normed, batch)
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu, nn.SIGMOID)
    return nn.logits(w, nn.rms_norm(w.token_embd_norm, x))  # the last norm, despite its name


def _short_convolution(w: Weights, x: Value, batch: Batch) -> Value:
    before, after, v = nn.linear(w.in_proj, x, 3 * x.width).split(x.width, x.width, x.width)
    return nn.linear(w.out_proj, recurrent.convolve(w.conv, v * before, batch, "shortconv.l_cache") * after, x.width)


@converts("lfm2", "Lfm2ForCausalLM", "LFM2ForCausalLM")
def convert(model: Checkpoint) -> None:
    # The config's width is rounded by rules that differ between releases, so the tensor's shape is used instead.
    model.config.values["intermediate_size"] = recurrence.outputs(model, "model.layers.0.feed_forward.w1.weight")
    _describe(model)


@converts("lfm2moe", "Lfm2MoeForCausalLM")
def convert_with_experts(model: Checkpoint) -> None:
    config = model.config
    config.require(norm_topk_prob=True, use_expert_bias=True, routed_scaling_factor=1)
    _describe(model)
    hugging_face.gather_experts(model, config.count("num_experts"))
    model.rename(r"\.expert_bias$", ".expert_bias.bias")
    model.metadata |= {
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_gating_func": nn.SIGMOID,
        "leading_dense_block_count": config.get("num_dense_layers", Whole),
    }


def _describe(model: Checkpoint) -> None:
    config = model.config
    config.require(conv_bias=False)
    config.assume(rope_theta=1e6, rms_norm_eps=config.real("norm_eps", 1e-5))
    config.assume(tie_word_embeddings=config.get("tie_embedding", bool, True))
    hugging_face.describe_decoder(model)
    layers = range(model.metadata["block_count"])
    listed = config.get("full_attn_idxs", set[Whole], layers)
    kinds = config.get("layer_types", list[str], ["full_attention" if i in listed else "conv" for i in layers])
    recurrence.place_attention(model, (kind != "conv" for kind in kinds))
    model.metadata["shortconv.l_cache"] = config.count("conv_L_cache", 3)
    model.rearrange(r"\.conv\.conv\.weight$", lambda taps: taps.squeeze(1))


@from_ollama("lfm2")
def translate(file: Translation) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.rename(r"^output_norm\.", "token_embd_norm.")
        file.values[TOKENIZER + "pre"] = "lfm2"
        if width := file.rows("blk.0.ffn_gate.weight"):
            file.set("feed_forward_length", width)
