"""SmallThinker: the MoE router runs before attention, so that the experts can be prefetched meanwhile."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 4  # with sliding windows, the first layer of each period has neither a window nor RoPE


@family("smallthinker")
def smallthinker(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for i, layer in enumerate(w.layers):
        route = nn.route(layer, x)
        normed = nn.rms_norm(layer.attn_norm, x)
        if c.window and i % _PERIOD == 0:
            x += nn.self_attention(layer, normed, batch)
        else:
            x += nn.self_attention(layer, normed, batch, rope, window=c.window or None)
        x += nn.experts(layer, nn.rms_norm(layer.ffn_norm, x), nn.relu, route)
    return nn.lm_head(w, x, batch)


@converts("smallthinker", "SmallThinkerForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.values["intermediate_size"] = config.count("moe_ffn_hidden_size")
    config.values["num_experts_per_tok"] = config.count("moe_num_active_primary_experts")
    hugging_face.describe_decoder(model)
    hugging_face.gather_experts(model, config.count("moe_num_primary_experts"))
    softmax = config.get("moe_primary_router_apply_softmax", bool, False)
    model.metadata["expert_gating_func"] = nn.SOFTMAX if softmax else nn.SIGMOID
    model.metadata["expert_feed_forward_length"] = config.count("moe_ffn_hidden_size")
    layout = [1] * model.metadata["block_count"]
    if any(config.get("sliding_window_layout", list[int], [])):
        layout = [int(i % _PERIOD > 0) for i in range(len(layout))]
        config.require(sliding_window_layout=layout)
        model.metadata["attention.sliding_window"] = config.count("sliding_window_size")
    config.require(rope_layout=layout)
