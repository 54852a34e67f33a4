"""The blocks that model families are written in."""

from puna.graph.value import Value, require
from puna.nn.attention import Keys, attend, cross_attention, project_qkv, remember, self_attention
from puna.nn.batch import Batch, Task, denoising
from puna.nn.config import Config
from puna.nn.ends import embed, embed_positions, embed_segments, encoder_head, head, logits
from puna.nn.experts import (
    SIGMOID,
    SOFTMAX,
    Route,
    expert_results,
    experts,
    feed_forward,
    route,
    route_by,
    routed_experts,
    shared_expert,
)
from puna.nn.functions import clip, exact_gelu, gelu, mean, mix, relu, side_by_side, sigmoid, silu, softcap, tanh, total
from puna.nn.latent import latent_attention
from puna.nn.layers import (
    fused_mlp,
    gated_mlp,
    layer_norm,
    linear,
    mlp,
    normalize,
    plain_norm,
    product,
    products,
    rms_norm,
)
from puna.nn.recurrent import StateSizes, gated_delta_net, mamba2
from puna.nn.rope import Rope, local_rope, rope, sharpness, yarn_growth
from puna.nn.weights import Weights

__all__ = [
    "SIGMOID",
    "SOFTMAX",
    "Batch",
    "Config",
    "Keys",
    "Rope",
    "Route",
    "StateSizes",
    "Task",
    "Value",
    "Weights",
    "attend",
    "clip",
    "cross_attention",
    "denoising",
    "embed",
    "embed_positions",
    "embed_segments",
    "encoder_head",
    "exact_gelu",
    "expert_results",
    "experts",
    "feed_forward",
    "fused_mlp",
    "gated_delta_net",
    "gated_mlp",
    "gelu",
    "head",
    "latent_attention",
    "layer_norm",
    "linear",
    "local_rope",
    "logits",
    "mamba2",
    "mean",
    "mix",
    "mlp",
    "normalize",
    "plain_norm",
    "product",
    "products",
    "project_qkv",
    "relu",
    "remember",
    "require",
    "rms_norm",
    "rope",
    "route",
    "route_by",
    "routed_experts",
    "self_attention",
    "shared_expert",
    "sharpness",
    "side_by_side",
    "sigmoid",
    "silu",
    "softcap",
    "tanh",
    "total",
    "yarn_growth",
]
