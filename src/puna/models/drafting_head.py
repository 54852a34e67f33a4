"""Converts the layer that some checkpoints have for drafting. GGUF puts it after the main stack."""

from puna.gguf.ollama import QWEN_HEAD_PARTS
from puna.models.checkpoint import Checkpoint

_OWN_PARTS = r"eh_proj|enorm|hnorm|embed_tokens|shared_head_\w+"


def move_after_stack(model: Checkpoint) -> None:
    """Give Qwen's head the place and the names that DeepSeek's has."""
    layer = f"model.layers.{model.config.count('num_hidden_layers')}."
    model.rename(r"^(model\.)?mtp\.layers\.0\.", layer)
    for theirs, usual in QWEN_HEAD_PARTS.items():
        model.rename(rf"^(model\.)?mtp\.{theirs}\.", f"{layer}{usual}.")
    model.drop(r"^(model\.)?mtp\.layers\.")  # The first head drafts any number of tokens.


def describe(model: Checkpoint) -> None:
    """State the head if there is one. `block_count` then includes it, so this comes after all that uses that."""
    main = model.metadata["block_count"]
    layer = rf"^model\.layers\.{main}\."
    if not model.matching(layer + r"eh_proj\."):
        return
    model.rename(layer + r"shared_head\.", f"model.layers.{main}.shared_head_")
    model.rename(rf"{layer}({_OWN_PARTS})\.", rf"blk.{main}.nextn.\1.")
    model.metadata |= {"block_count": main + 1, "nextn_predict_layers": 1}
