"""Tiny models in folders as sentence-transformers publishes them, and that library as the oracle."""

import json
import shutil

import pytest
import torch

from support.tiny import tiny

LIMIT = 32
SHORT = "Why Is The Sky Blue?"
LONG = "The quick brown fox jumps over the lazy dog. " * 4 + "Why is the sky blue?"
PROMPTS = {"query": "Why: ", "document": "The sky: "}


def sentence_folder(parent, name, include_prompt=True, max_seq_length=LIMIT, do_lower_case=False, **model_settings):
    folder = shutil.copytree(tiny(name).folder, parent / name)
    if not (folder / "modules.json").exists():  # a cross-encoder keeps its limit with the tokenizer
        _update(folder / "tokenizer_config.json", model_max_length=max_seq_length)
        return folder
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([module | {"name": str(i)} for i, module in enumerate(modules)]))
    _update(folder / "sentence_bert_config.json", max_seq_length=max_seq_length, do_lower_case=do_lower_case)
    _update(folder / "config_sentence_transformers.json", **model_settings)
    _update(folder / "1_Pooling" / "config.json", include_prompt=include_prompt, word_embedding_dimension=64)
    return folder


def _update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def sentence_transformer(folder, **settings):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder), device="cpu", **settings)


def cross_encoder(folder):
    """It gives logits, as puna does."""
    library = pytest.importorskip("sentence_transformers")
    return library.CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
