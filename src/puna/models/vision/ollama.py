"""Steps that the translations of several of Ollama's image encoders share."""

import numpy as np

from puna.models.ollama import Translation
from puna.models.vision.colours import Colours

_LAYER_PARTS = {
    "layer_norm1|attn_norm": "ln1",
    "layer_norm2|ffn_norm": "ln2",
    "attn_output": "attn_out",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
}


def describe_colours(file: Translation, usual: Colours) -> None:
    """Supply the normalization constants, which for most families Ollama keeps in its code and not in the file."""
    for key, values in usual.items():
        file.default(f"vision.{key}", np.array(values, np.float32))


def rename_layers(file: Translation) -> None:
    for theirs, ours in _LAYER_PARTS.items():
        file.rename(rf"^(v\.blk\.\d+)\.({theirs})\.", rf"\1.{ours}.")
