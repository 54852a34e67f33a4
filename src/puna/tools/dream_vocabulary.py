"""Dream has no tokenizer.json. Its tokenizer is Qwen 2's, as two tables beside code of its own, which is never run."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from puna.models.settings import Settings, read_text
from puna.text.pretokenizers import PRETOKENIZERS

FILES = ["vocab.json", "merges.txt"]


def is_among(names: Container[str]) -> bool:
    return "tokenization_dream.py" in names and "tokenizer.json" not in names


def as_tokenizer_json(folder: Path, options: Settings) -> Settings:
    vocabulary, merges = (folder / name for name in FILES)
    pairs = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version:")]
    added = options.get("added_tokens_decoder", dict[str, dict[str, Any]])
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        for pattern in PRETOKENIZERS["qwen2"].patterns
    ]
    content = {
        "model": {"vocab": Settings.read(vocabulary).values, "merges": pairs},
        "added_tokens": [token | {"id": int(key) if key.isdecimal() else key} for key, token in added.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, {"type": "ByteLevel", "use_regex": False}]},
    }
    return Settings(vocabulary, content)
