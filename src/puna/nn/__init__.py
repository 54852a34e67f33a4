"""The blocks that model families are written in."""

from puna.graph.value import Value
from puna.nn.attention import cross_attention, self_attention
from puna.nn.batch import Batch, Task
from puna.nn.config import Config
from puna.nn.ends import embed, embed_positions, embed_segments, encoder_head, head, logits
from puna.nn.experts import experts
from puna.nn.functions import exact_gelu, gelu, relu, side_by_side, silu, softcap
from puna.nn.layers import gated_mlp, layer_norm, linear, mlp, rms_norm
from puna.nn.recurrent import StateSizes, gated_delta_net, mamba2
from puna.nn.rope import rope
from puna.nn.weights import Weights

__all__ = [
    "Batch",
    "Config",
    "StateSizes",
    "Task",
    "Value",
    "Weights",
    "cross_attention",
    "embed",
    "embed_positions",
    "embed_segments",
    "encoder_head",
    "exact_gelu",
    "experts",
    "gated_delta_net",
    "gated_mlp",
    "gelu",
    "head",
    "layer_norm",
    "linear",
    "logits",
    "mamba2",
    "mlp",
    "relu",
    "rms_norm",
    "rope",
    "self_attention",
    "side_by_side",
    "silu",
    "softcap",
]
