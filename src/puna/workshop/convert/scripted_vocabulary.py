"""Dream and Kimi have no tokenizer.json, but tables beside code of their own. The code is never run."""

import base64
from collections.abc import Container
from itertools import pairwise
from pathlib import Path
from typing import Any

from gguf.vocab import bytes_to_unicode

from puna.errors import ModelFileError
from puna.models.settings import JsonConfig, read_text
from puna.text.pretokenizers import PRETOKENIZERS

_DREAM = ["vocab.json", "merges.txt"]
_KIMI = ["tiktoken.model"]
_TABLES = {"tokenization_dream.py": _DREAM, "tokenization_kimi.py": _KIMI, "tokenization_moonshot.py": _KIMI}
_LONGEST_TOKEN = 1024  # bytes


def tables(names: Container[str]) -> list[str]:
    """The files that stand in for tokenizer.json in a folder with these files, if any do."""
    found = (files for script, files in _TABLES.items() if script in names)
    return [] if "tokenizer.json" in names else next(found, [])


def as_tokenizer_json(files: list[str], options: JsonConfig) -> JsonConfig:
    paths = [options.path.with_name(name) for name in files]
    model, pretokenizer = (_dream(*paths), "qwen2") if files == _DREAM else (_tiktoken(*paths), "kimi-k2")
    added = options.get("added_tokens_decoder", dict[str, dict[str, Any]])
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        for pattern in PRETOKENIZERS[pretokenizer].patterns
    ]
    content = {
        "model": model,
        "added_tokens": [token | {"id": int(key) if key.isdecimal() else key} for key, token in added.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, {"type": "ByteLevel", "use_regex": False}]},
    }
    return JsonConfig(paths[0], content)


def _dream(vocabulary: Path, merges: Path) -> dict[str, Any]:
    pairs = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version:")]
    return {"vocab": JsonConfig.read(vocabulary).values, "merges": pairs}


def _tiktoken(path: Path) -> dict[str, Any]:
    """Each line is a token in base 64 and its rank, which is also its id. The merges follow from the ranks."""
    letters = bytes_to_unicode()
    lines = map(str.split, read_text(path).split("\n"))
    try:
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
            for token, rank in filter(None, lines)
        }
    except ValueError as error:
        raise ModelFileError(f"{path} is not a list of tokens and ranks ({error}); download it again") from error
    if max(map(len, ranks), default=0) > _LONGEST_TOKEN:
        raise ModelFileError(f"{path} has a token of more than {_LONGEST_TOKEN} bytes; download it again")
    merges = (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    return {"vocab": ranks, "merges": [tuple(parts) for parts in merges if len(parts) == 2]}


def _last_merge(token: str, ranks: dict[str, int]) -> list[str]:
    """What the tokens of lower rank make of this one's bytes."""
    parts = list(token)
    own = ranks[token]
    while len(parts) > 2:
        rank, at = min((ranks.get(left + right, own), i) for i, (left, right) in enumerate(pairwise(parts)))
        if rank >= own:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
