"""Steps that the translations of several of Ollama's image encoders share."""

from collections.abc import Sequence

import numpy as np

from puna.gguf.ollama import Draft

_LAYER_PARTS = {
    "layer_norm1|attn_norm": "ln1",
    "layer_norm2|ffn_norm": "ln2",
    "attn_output": "attn_out",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
}


def describe_colours(file: Draft, mean: Sequence[float], deviation: Sequence[float]) -> None:
    """Ollama keeps most families' in its code."""
    file.default("vision.image_mean", np.array(mean, np.float32))
    file.default("vision.image_std", np.array(deviation, np.float32))


def rename_layers(file: Draft) -> None:
    for theirs, ours in _LAYER_PARTS.items():
        file.rename(rf"^(v\.blk\.\d+)\.({theirs})\.", rf"\1.{ours}.")
