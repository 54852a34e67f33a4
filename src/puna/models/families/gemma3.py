"""Gemma 3, with five sliding-window layers to each global one, and EmbeddingGemma, which is bidirectional."""

import re

from puna import nn
from puna.models import hugging_face, pooling
from puna.models.checkpoint import Checkpoint
from puna.models.families import gemma
from puna.models.ollama import TOKENIZER, VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import JsonConfig
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 6
_LARGEST = 62  # layers in the 27B model


@family("gemma3")
def gemma3(w: Weights, c: Config, batch: Batch) -> Value:
    return gemma.lm_head(w, _stack(w, c, batch, c.window), batch)


@family("gemma-embedding")
def embedding(w: Weights, c: Config, batch: Batch) -> Value:
    batch = batch.bidirectional()
    x = nn.rms_norm(w.output_norm, _stack(w, c, batch, c.window // 2 + 1))  # the window spans both sides
    for name in ("dense_2", "dense_3"):  # these are linear, so they can be applied before pooling
        if w[name]:
            x = nn.linear(w[name], x, c.count(f"{name}_feat_out"))
    w.output.discard()
    return nn.encoder_head(w, x, batch)


def _stack(w: Weights, c: Config, batch: Batch, window: int) -> Value:
    x = gemma.embed(w, batch)
    scale = gemma.query_scalar(c.depth, c.width, c.heads, c.key_width, largest=_LARGEST) ** -0.5
    full = nn.rope(w, batch)
    local = nn.local_rope(c, batch)
    spans = batch.layout.longest_span > 0
    for layer in w.layers:
        rope, reach = (local, window) if layer.config.is_sliding(_PERIOD) else (full, None)
        normed = nn.rms_norm(layer.attn_norm, x)
        attended = nn.self_attention(layer, normed, batch, rope, scale=scale, window=reach, spans=spans)
        x += nn.rms_norm(layer.post_attention_norm, attended)
        x += nn.rms_norm(layer.post_ffw_norm, nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.gelu))
    return x


@converts("gemma3", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    model.config.require(use_bidirectional_attention=False)
    _convert_stack(model)


@converts("gemma-embedding", "Gemma3TextModel")
def convert_embedding(model: Checkpoint) -> None:
    model.config.assume(use_bidirectional_attention=False)
    model.config.require(use_bidirectional_attention=True)
    hugging_face.restore_prefix(model)
    pooling.describe(model, others=("Dense",))
    _convert_stack(model)
    model.metadata["attention.causal"] = False
    for number in (2, 3):
        if (path := model.folder / f"{number}_Dense" / "config.json").exists():
            dense = JsonConfig.read(path)
            dense.require(activation_function="torch.nn.modules.linear.Identity", bias=False)
            model.tensor(f"{number}_Dense/linear.weight")
            model.rename(rf"^{number}_Dense/linear\.", f"dense_{number}.")
            model.metadata |= {f"dense_{number}_feat_{end}": dense.count(f"{end}_features") for end in ("in", "out")}


def _convert_stack(model: Checkpoint) -> None:
    config = model.config
    # The published configs omit values that equal these defaults.
    config.assume(vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=131072)
    config.assume(rope_theta=1e6, sliding_window=4096)
    config.require(attn_logit_softcapping=None)
    gemma.describe(model)
    gemma.add_one_to_norms(model)
    hugging_face.describe_windows(model, _PERIOD)
    gemma.fold_query_scalar(model, r"\.q_norm\.", _LARGEST)


@from_ollama("gemma3")
def translate(file: Translation) -> None:
    if "dense.0.weight" in file.tensors:
        _translate_embedding(file)
        return
    marked = file.has("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
    marked |= any(f"{TOKENIZER}add_{kind}_token" in file.values for kind in ("padding", "unknown"))
    marked |= file.has("block_count") and not file.has("attention.layer_norm_rms_epsilon")
    if not file.set_aside(*VISION) and not marked:
        return
    file.alias("rope.global.freq_base", "rope.freq_base")
    file.alias("rope.local.freq_base", "rope.freq_base_swa")
    file.default("rope.freq_base", 1e6)
    file.default("rope.freq_base_swa", 1e4)
    file.default("attention.layer_norm_rms_epsilon", 1e-6)
    file.alias_yarn_betas()
    context = file.count("context_length")
    layers = file.metadata.integer(file.key("block_count"), 0)
    if file.metadata.integer(file.key("attention.sliding_window"), context) < context:
        # The 1B model states Gemma 2's soft cap. Only relatives without a window really have one.
        file.values.pop(file.key("final_logit_softcapping"), None)
    if context >= 131072 or layers in (34, 48, 62):  # from 4B up, whose first files state a shorter context
        file.default("rope.scaling.type", "linear")
        file.default("rope.scaling.factor", 8.0)
    file.trim_vocabulary(file.rows("token_embd.weight"))


def _translate_embedding(file: Translation) -> None:
    file.rename_architecture("gemma-embedding")
    for name in ("attention.causal", "attention.sliding_window_pattern"):
        file.values.pop(file.key(name), None)
    file.default("rope.freq_base_swa", 1e4)
    file.rename(r"^norm\.", "output_norm.")
    for theirs, ours in (("dense.0", "dense_2"), ("dense.1", "dense_3")):
        if rows := file.rows(f"{theirs}.weight"):
            file.set(f"{ours}_feat_in", file.tensors[f"{theirs}.weight"].shape[-1])
            file.set(f"{ours}_feat_out", rows)
            file.rename(f"^{re.escape(theirs)}", ours)
