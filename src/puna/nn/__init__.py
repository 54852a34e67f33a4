"""The blocks that model families are written in."""

from puna.graph.value import Value
from puna.nn.attention import Keys, attend, cross_attention, project_qkv, remember, self_attention
from puna.nn.batch import Batch, Task
from puna.nn.config import Config
from puna.nn.ends import embed, embed_positions, embed_segments, encoder_head, head, logits
from puna.nn.experts import SIGMOID, SOFTMAX, Route, expert_results, experts, route, routed_experts, shared_expert
from puna.nn.functions import exact_gelu, gelu, relu, side_by_side, sigmoid, silu, softcap, total
from puna.nn.latent import latent_attention
from puna.nn.layers import gated_mlp, layer_norm, linear, mlp, rms_norm
from puna.nn.recurrent import StateSizes, gated_delta_net, mamba2
from puna.nn.rope import rope
from puna.nn.weights import Weights

__all__ = [
    "SIGMOID",
    "SOFTMAX",
    "Batch",
    "Config",
    "Keys",
    "Route",
    "StateSizes",
    "Task",
    "Value",
    "Weights",
    "attend",
    "cross_attention",
    "embed",
    "embed_positions",
    "embed_segments",
    "encoder_head",
    "exact_gelu",
    "expert_results",
    "experts",
    "gated_delta_net",
    "gated_mlp",
    "gelu",
    "head",
    "latent_attention",
    "layer_norm",
    "linear",
    "logits",
    "mamba2",
    "mlp",
    "project_qkv",
    "relu",
    "remember",
    "rms_norm",
    "rope",
    "route",
    "routed_experts",
    "self_attention",
    "shared_expert",
    "side_by_side",
    "sigmoid",
    "silu",
    "softcap",
    "total",
]
