"""Vocabularies and texts for the tests of tokenizers and chat templates."""

import os
import random
from functools import cache
from pathlib import Path

import gguf
import pytest

from puna import load_tokenizer
from puna.gguf import Metadata
from puna.text import Tokenizer

NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
BYTE = 6
BYTE_CHARACTERS = gguf.vocab.bytes_to_unicode()

ASCII = [
    *("the", " quick", "Brown", " FOX", "camelCase", "'s", "'T", "'re", "'LL", "'d", "7", "42", "1234567", "3.14"),
    *(" ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n"),
    *"aZ!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
]
UNCASED = [*"中文かなカナ한글ไยשלمر٣３½²Ⅷ…。，、！—“”€©→🦙🚀\u00a0\u2003\u3000\u200d", "你好", "🏳\u200d🌈"]
CASED = [*"éÉßñİЖжΩωǅʰ\u0301\ufe0f", "Привет", "über", "नमस्ते"]


def random_text(seed, count, alphabet=(*ASCII, *UNCASED, *CASED)):
    return "".join(random.Random(seed).choices(alphabet, k=count))


def data(name):
    folder = os.environ.get("PUNA_TEST_DATA") or pytest.skip("PUNA_TEST_DATA is not set")
    return Path(folder) / name


def public_path(name):
    return data(f"vocabularies/ggml-vocab-{name}.gguf")


@cache
def public(name):
    return load_tokenizer(public_path(name))


def byte_level(controls=(), user_defined=(), merges=(), words=(), **keys):
    """The keys of a vocabulary in which each byte's id is its value."""
    normal = [*(BYTE_CHARACTERS[byte] for byte in range(256)), *(merge.replace(" ", "") for merge in merges), *words]
    kinds = dict.fromkeys(normal, NORMAL) | dict.fromkeys(controls, CONTROL) | dict.fromkeys(user_defined, USER_DEFINED)
    common = {"model": "gpt2", "pre": "gpt-2", "merges": list(merges)}
    return common | {"tokens": list(kinds), "token_type": list(kinds.values())} | keys


def pieces(normal, controls=(), **keys):
    """The keys of a SentencePiece vocabulary, in which earlier pieces score higher."""
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    kinds |= dict.fromkeys(normal, NORMAL) | dict.fromkeys(controls, CONTROL)
    scores = [-float(rank) for rank in range(len(kinds))]
    return {"model": "llama", "tokens": list(kinds), "token_type": list(kinds.values()), "scores": scores} | keys


def build(keys, **others):
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return Tokenizer(Metadata(named | others))


def save(keys, path):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
