"""EAGLE-3: one Llama layer over a token's embedding and a fusion of three of the model's hidden states."""

import numpy as np

from puna import nn
from puna.gguf.lazy_tensor import Array
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, draft_family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Weights
from puna.nn.drafting import DraftOutputs, DraftTarget, draft_logits, input_state


@draft_family("eagle3")
def eagle3(w: Weights, c: Config, batch: Batch, target: DraftTarget) -> DraftOutputs:
    depth = len(target.between) - 1
    features = target.layer_inputs(c, default=[2, depth // 2, depth - 3])
    if c.flag("norm_before_fc", False):
        features = nn.rms_norm(w.enc.output_norm, features)
    nn.require(c.blocks == 1, f"an EAGLE-3 draft has one layer, not {c.blocks}")
    (layer,) = w.layers
    token = nn.embed(w.token_embd or target.weights.token_embd, batch)
    state = input_state(batch, c.width)
    normed = nn.rms_norm(layer.attn_norm_2, state)
    q, k, v = nn.project_qkv(layer, nn.concat([nn.rms_norm(layer.attn_norm, token), normed]))
    rope = nn.rope(w, batch, interleaved=True)
    attended = nn.attend(rope(q, c.key_width), nn.write_kv_cache(rope(k, c.key_width), v, c.kv_heads, batch))
    x = (normed if c.flag("norm_before_residual", False) else state) + nn.linear(layer.attn_output, attended, c.width)
    x += nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    logits = draft_logits(w, nn.rms_norm(w.output_norm, x), target)
    return DraftOutputs(nn.linear(w.fc, features, c.width), logits, nn.select_outputs(x))


@converts("eagle3", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel")
def convert(model: Checkpoint) -> None:
    outer = model.config
    if "transformer_layer_config" in outer:
        model.config = outer.section("transformer_layer_config")
    model.config.values |= {"num_hidden_layers": 1, "tie_word_embeddings": True}  # its head may be the model's
    model.rename(r"^midlayer\.", "layers.0.")
    hugging_face.restore_prefix(model)
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)
    model.metadata |= {key: outer.get(key, bool, False) for key in ("norm_before_residual", "norm_before_fc")}
    for section in (outer, outer.section("eagle_config") if "eagle_config" in outer else outer):
        if layers := section.get("eagle_aux_hidden_state_layer_ids", list[Whole], []):
            model.metadata["target_layers"] = layers
    model.rename(r"^model\.layers\.0\.hidden_norm\.", "blk.0.attn_norm_2.")
    model.rename(r"^input_norm\.", "enc.output_norm.")
    model.drop(r"^t2d$")
    model.compute(r"^d2t$", _absolute_ids)


def _absolute_ids(offsets: Array) -> Array:
    """A checkpoint has each id's distance from its place. Float32 holds any vocabulary's ids exactly."""
    return offsets + np.arange(offsets.size, dtype=np.float32)
