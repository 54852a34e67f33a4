"""Converts a checkpoint's multi-token prediction (MTP) layers. GGUF puts them after the main stack."""

from itertools import count, takewhile

from puna.models.checkpoint import Checkpoint

_OWN_PARTS = r"eh_proj|enorm|hnorm|embed_tokens|shared_head_\w+"
# Qwen's names for the parts of a drafting head besides its layer. GGUF's follow DeepSeek's.
QWEN_HEAD_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "embed_tokens": "embed_tokens",
    "shared_head.norm": "shared_head_norm",
    "shared_head.head": "shared_head_head",
}


def move_after_stack(model: Checkpoint) -> None:
    """Give Qwen's MTP heads the layer numbers and names that DeepSeek's have. Their shared parts are copied to each."""
    main = model.config.count("num_hidden_layers")
    model.rename(r"^model\.mtp\.", "mtp.")
    for i in takewhile(lambda i: model.matching(rf"^mtp\.layers\.{i}\."), count()):
        layer = f"model.layers.{main + i}."
        model.rename(rf"^mtp\.layers\.{i}\.", layer)
        for theirs, usual in QWEN_HEAD_PARTS.items():
            for name in model.matching(rf"^mtp\.{theirs}\."):
                model.add(name.replace(f"mtp.{theirs}", layer + usual), model.tensors[name])
    model.drop(rf"^mtp\.({'|'.join(QWEN_HEAD_PARTS)})\.")


def describe(model: Checkpoint) -> None:
    """Write the metadata of any MTP heads. Call this last, because `block_count` then includes them."""
    main = model.metadata["block_count"]
    for i in takewhile(lambda i: f"model.layers.{i}.eh_proj.weight" in model.tensors, count(main)):
        layer = rf"^model\.layers\.{i}\."
        model.rename(layer + r"shared_head\.", f"model.layers.{i}.shared_head_")
        model.rename(rf"{layer}({_OWN_PARTS})\.", rf"blk.{i}.nextn.\1.")
        model.metadata |= {"block_count": i + 1, "nextn_predict_layers": i + 1 - main}
