"""Describes RWKV's vocabulary, which comes as a text file rather than a tokenizer.json, as GGUF metadata."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import TokenType

from puna.errors import ModelFileError
from puna.models.settings import read_text
from puna.text.rwkv import escape

NAME = "rwkv_vocab_v20230424.txt"

_LINE = re.compile(r"""(\d{1,9}) (b?(?:'(?:[^'\\]|\\.)+'|"(?:[^"\\]|\\.)+")) \d+""")  # id, literal, length


def describe(path: Path, size: int) -> dict[str, Any]:
    """The keys, less their prefix, for an embedding table of `size` rows."""
    tokens = ["<s>", *(f"[PAD{i}]" for i in range(1, size))]
    types = [TokenType.CONTROL] + [TokenType.UNUSED] * (size - 1)
    for line in filter(None, map(str.strip, read_text(path).split("\n"))):
        number, token = _parse(path, line)
        if not 0 < number < size:
            raise ModelFileError(f"{path} has a token {number}, but the model has embeddings for 1 to {size - 1}")
        tokens[number] = escape(token)
        types[number] = TokenType.NORMAL
    keys = {
        "model": "rwkv",
        "tokens": tokens,
        "token_type": list(map(int, types)),
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    # A blank line ends a turn.
    return keys | ({"eot_token_id": tokens.index(r"\n\n")} if r"\n\n" in tokens else {})


def _parse(path: Path, line: str) -> tuple[int, bytes]:
    with suppress(SyntaxError, ValueError):
        if match := _LINE.fullmatch(line):
            token = ast.literal_eval(match[2])
            return int(match[1]), token.encode() if isinstance(token, str) else token
    raise ModelFileError(f"{path} is damaged: the line {line[:80]!r} is not an id, a quoted token and a length")
