"""Gemma 4's assistant: a few narrow Gemma 4 layers that attend to the model's own KV cache."""

import math

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import gemma4
from puna.models.registry import converts, draft_family
from puna.nn import Batch, Config, Weights
from puna.nn.drafting import DraftOutputs, DraftTarget, input_state


@draft_family("gemma4-assistant")
def assistant(w: Weights, c: Config, batch: Batch, target: DraftTarget) -> DraftOutputs:
    width = target.final.width
    nn.require(target.shared_keys and c.count("embedding_length_out") == width, "the assistant is for another model")
    w = w.overriding({"nextn_predict_layers": 0, "attention.shared_kv_layers": c.blocks})
    token = nn.embed(target.weights.token_embd, batch, scale=math.sqrt(width))
    x = nn.linear(w.nextn.pre_projection, nn.concat([token, input_state(batch, width)]), c.width)
    attention = gemma4.SharedAttention(w, batch, period=6, keys=target.shared_keys)
    for layer in w.layers:
        x = gemma4.block(layer, x, attention)
    x = nn.rms_norm(w.output_norm, x)
    for clusters in (w.masked_embd_centroids, w.masked_embd_ordering):  # they only narrow the search of the logits
        clusters.discard()
    state = nn.linear(w.nextn.post_projection, nn.select_outputs(x), width)
    return DraftOutputs(target.final, nn.logits(w, x), state, shares_cache=True)


@converts("gemma4-assistant", "Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
def convert(model: Checkpoint) -> None:
    width = model.config.count("backbone_hidden_size")
    hugging_face.keep_text_model(model)
    model.config.assume(hidden_size_per_layer_input=0)
    gemma4.convert(model)
    model.metadata |= {"embedding_length_out": width, "nextn_predict_layers": model.metadata["block_count"]}
    model.drop(r"^masked_embedding\.")
    model.rename(r"^(pre|post)_projection\.", r"nextn.\1_projection.")
