import random
import unicodedata

import pytest
from support import llama_cpp
from support.sweeps import sweep
from text import samples

from puna.errors import UnsupportedError
from puna.text.pretokenizers import PRETOKENIZERS, identify

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
NAMES = [name for name, row in PRETOKENIZERS.items() if row.byte_level]
RECENT = ("mellum2", "laguna", "minicpm5", "talkie", "granite-embed-multi-97m", "cohere2moe")
ROWS = list({PRETOKENIZERS[name]: name for name in reversed(NAMES)}.values())


@pytest.fixture(scope="module")
def pairs():
    """A vocabulary that merges every two bytes, so that a word cut elsewhere gives other tokens."""
    used = [samples.BYTE_CHARACTERS[byte] for byte in sorted(set(samples.random_text(0, 9000).encode()))]
    merges = [f"{first} {second}" for first in used for second in used]
    random.Random(0).shuffle(merges)
    return samples.byte_level(merges=merges, words=["the", "Brown"], add_bos_token=False)


def comparable_text(name):
    """Random text, less what llama.cpp approximates. There puna follows the pattern of the model's makers."""
    alphabet = [*samples.ASCII, *samples.UNCASED, *samples.CASED]
    patterns = " ".join(PRETOKENIZERS[name].patterns)
    if r"\p{Lu}" in patterns:  # it knows the case of ASCII letters only, and for the next few of none
        alphabet = [text for text in alphabet if text.isascii() or not any(map(is_letter_or_mark, text))]
    if name in ("kimi-k2", "youtu", "tiny_aya", "cohere2moe"):
        alphabet = [text.lower() for text in alphabet]
    if r"\p{S}" in patterns:  # it takes the tilde for no symbol
        alphabet.remove("~")
    if r"\s?" in patterns:  # and here only ASCII for white space
        alphabet = [text for text in alphabet if text.isascii() or not text.isspace()]
    if r"\d" in patterns:  # it groups digits whatever follows them, and does not cut before the first
        alphabet = [f"x{text} " if text[-1].isnumeric() else text for text in alphabet]
    return samples.random_text(name, 4000, alphabet)


def is_letter_or_mark(character):
    return unicodedata.category(character)[0] in "LM"


@pytest.mark.parametrize("name", sweep(NAMES, every=6))
def test_agrees_with_llama_cpp(pairs, tmp_path, name):
    keys = pairs | {"pre": name}
    text = comparable_text(name)
    try:
        expected = llama_cpp.tokenize(samples.save(keys, tmp_path / "pairs.gguf"), text)
    except AssertionError:
        if name in RECENT:
            pytest.skip("this llama.cpp is older than the name")
        raise
    assert samples.build(keys).tokenize(text) == expected


@pytest.mark.parametrize(("lowercase", "expected"), [(False, [0, 2, 3, 1]), (True, [3, 3, 1])])
def test_a_vocabulary_of_words_drops_white_space(lowercase, expected):
    keys = {"model": "whitespace", "pre": "whitespace", "tokens": ["A", "a", "b", "ab"], "merges": ["a b"]}
    assert samples.build(keys | {"normalizer.lowercase": lowercase}).tokenize(" Ab \n ab\u3000a") == expected


@pytest.mark.parametrize("name", sweep(ROWS, every=6))
def test_long_runs_survive(name):
    tokenizer = samples.build(samples.byte_level(pre=name))
    for text in (" " * 150_000 + "x", "7" * 150_000 + "x", "A" * 150_000):
        assert bytes(tokenizer.tokenize(text)) == text.encode()


def described(*steps, whole_words=False, normalizer=None):
    sequence = {"type": "Sequence", "pretokenizers": list(steps)}
    return {"normalizer": normalizer, "pre_tokenizer": sequence, "model": {"ignore_merges": whole_words}}


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def test_identifies_a_tokenizer_json():
    gpt2 = BYTE_LEVEL | {"use_regex": True}
    assert identify({"pre_tokenizer": gpt2}) == "gpt-2"
    assert identify(described({"type": "Digits", "individual_digits": True}, gpt2)) == "smollm"
    assert identify(described(split(QWEN), BYTE_LEVEL, normalizer={"type": "NFC"})) == "qwen2"
    assert identify(described(split(LLAMA), BYTE_LEVEL, whole_words=True)) == "llama-bpe"
    assert identify(described(split(LLAMA), BYTE_LEVEL)) == "dbrx"


@pytest.mark.parametrize(
    "description",
    [
        {},
        described(split(QWEN)),
        described(split(r"\w+"), BYTE_LEVEL),
        described(split(QWEN), BYTE_LEVEL | {"add_prefix_space": True}),
        described(split(QWEN), BYTE_LEVEL, normalizer={"type": "Lowercase"}),
    ],
)
def test_does_not_guess(description):
    with pytest.raises(UnsupportedError):
        identify(description)
