"""DFlash: a few Qwen3 layers that fill in a block of masks at once, by block diffusion in one step.

Every layer attends to the block, in both directions, and to keys and values that it projects from a fusion of the
model's hidden states.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, draft_family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Rope, Value, Weights
from puna.nn.drafting import DraftBlock, DraftOutputs, DraftTarget, draft_logits, input_state

_MASK = "tokenizer.ggml.mask_token_id"


@draft_family("dflash")
def dflash(w: Weights, c: Config, batch: Batch, target: DraftTarget) -> DraftOutputs:
    nn.require(c.width == target.final.width, f"the draft is {c.width} wide, and the model {target.final.width}")
    features = nn.rms_norm(w.enc.output_norm, nn.linear(w.fc, target.layer_inputs(c), c.width))
    batch = replace(batch, causal=False)
    context = input_state(batch, c.width)
    rope = nn.rope(w, batch)
    x = nn.embed(w.token_embd or target.weights.token_embd, batch, scale=c.positive("embedding_scale", 1))
    writes = []
    for layer in w.layers:
        own = layer.config
        keys = nn.write_kv_cache(*_keys_and_values(layer, context, rope), own.kv_heads, batch, own.sliding_window())
        writes.append(keys.stored)
        normed = nn.rms_norm(layer.attn_norm, x)
        q = nn.rms_norm(layer.attn_q_norm, nn.linear(layer.attn_q, normed, own.heads * own.key_width), own.key_width)
        keys = keys.written(*_keys_and_values(layer, normed, rope))
        attended = nn.attend(rope(q, own.key_width), keys, c.positive("attention.scale", None))
        x += nn.linear(layer.attn_output, attended, c.width)
        x += nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    block = DraftBlock(c.count("block_size", 16, low=2), c.metadata.integer(_MASK, low=0, high=c.vocabulary - 1))
    x = nn.rms_norm(w.output_norm, x) * c.positive("logit_scale", 1)
    logits = draft_logits(w, x, target, partial(nn.softcap, cap=c.positive("final_logit_softcapping", None)))
    return DraftOutputs(features, logits, block=block, context_writes=list(filter(None, writes)))


def _keys_and_values(layer: Weights, x: Value, rope: Rope) -> tuple[Value, Value]:
    c = layer.config
    k = nn.rms_norm(layer.attn_k_norm, nn.linear(layer.attn_k, x, c.kv_heads * c.key_width), c.key_width)
    return rope(k, c.key_width), nn.linear(layer.attn_v, x, c.kv_heads * c.value_width)


@converts("dflash", "DFlashDraftModel")
def convert(model: Checkpoint) -> None:
    config = model.config
    own = config.section("dflash_config")
    config.values["tie_word_embeddings"] = True  # its embeddings and its head are the model's
    hugging_face.restore_prefix(model)
    hugging_face.describe_decoder(model)
    if config.get("use_sliding_window", bool, False):
        hugging_face.describe_windows(model, listed=True)
    model.metadata |= {
        "block_size": own.count("block_size", config.count("block_size", 16)),
        "target_layers": [layer + 1 for layer in own.get("target_layer_ids", list[Whole])],  # it names their outputs
        _MASK: np.uint32(own.get("mask_token_id", Whole)),
    }
    model.rename(r"^hidden_norm\.", "enc.output_norm.")
