"""The same tokenizer in transformers and in puna."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import snapshot_download
from support import vocabularies

from puna.gguf import Metadata
from puna.models.settings import JsonConfig
from puna.workshop.convert.vocabulary import describe_vocabulary


@cache
def load(name):
    """Their tokenizer and our metadata, for a kind in support.vocabularies or a Hugging Face repository."""
    with tempfile.TemporaryDirectory() as scratch:
        if "/" in name:
            folder = Path(snapshot_download(name, allow_patterns=["tokenizer*.json", "special_tokens_map.json"]))
            theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        else:
            folder = Path(scratch)
            theirs = getattr(vocabularies, name)(folder)
            theirs.save_pretrained(folder)
        config = JsonConfig(folder / "config.json", {})
        keys = describe_vocabulary(config, config, len(theirs))
    arrays = {key: np.frombuffer(value, np.uint8) for key, value in keys.items() if isinstance(value, bytes)}
    return theirs, Metadata(keys | arrays)
