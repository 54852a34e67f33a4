"""Writes the pooling type of a converted embedding model, or the labels of a classifier."""

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.models.checkpoint import Checkpoint
from puna.models.settings import JsonConfig, read_json
from puna.nn.batch import POOLINGS

_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}


class _Module(msgspec.Struct):
    type: str
    path: str


def describe(model: Checkpoint, others: tuple[str, ...] = ()) -> None:
    """Write a sentence-transformers model's pooling type. Other checkpoints do not state one.

    `others` are the kinds of module that the family converts itself.
    """
    listing = model.folder / "modules.json"
    for module in read_json(listing, list[_Module]) if listing.exists() else []:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            if not module.path.replace("_", "").isalnum():
                raise ModelFileError(f"{listing} puts its pooling in {module.path!r}, which is not a plain folder name")
            model.metadata["pooling_type"] = _pooling_type(JsonConfig.read(model.folder / module.path / "config.json"))
        elif kind not in ("Transformer", "Normalize", *others):
            raise UnsupportedError(f"{listing} lists a {kind!r} module, which GGUF cannot hold for this family")


def _pooling_type(pooling: JsonConfig) -> int:
    flagged = [key.removeprefix("pooling_mode_") for key, on in pooling.values.items() if "_mode_" in key and on]
    stated = pooling.get("pooling_mode", str | list[str], flagged)
    mode = stated if isinstance(stated, str) else " and ".join(stated)
    if mode not in _MODES:
        raise UnsupportedError(f"{pooling.path} asks for {mode!r} pooling; GGUF has mean, cls and lasttoken")
    return POOLINGS.index(_MODES[mode])


def describe_classifier(model: Checkpoint) -> None:
    """Mark a model as one that scores texts, and name its outputs."""
    labels = model.config.get("id2label", dict[str, str], {"0": "LABEL_0", "1": "LABEL_1"})
    model.metadata |= {
        "pooling_type": POOLINGS.index("rank"),
        "classifier.output_labels": [labels.get(str(i), f"LABEL_{i}") for i in range(len(labels))],
    }
