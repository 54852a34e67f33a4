from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import llama_cpp
from text import samples
from text.samples import build, byte_level, pieces, public

from puna.errors import ModelFileError, RequestError, UnsupportedError

PUBLIC = ["bert-bge", "deepseek-coder", "falcon", "gpt-2", "llama-spm", "starcoder"]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_vocabularies_are_exact(name):
    path = samples.public_path(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert public(name).tokenize_many(texts) == expected
    if name != "bert-bge":
        assert [public(name).detokenize(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", ["falcon", "gpt-2", "llama-spm", "starcoder"])
def test_random_text_with_special_tokens_agrees_with_llama_cpp(name):
    specials = list(public(name).vocabulary.controls)[:5]
    text = samples.random_text(name, 5000, [*samples.ASCII, *samples.UNCASED, *samples.CASED, *specials])
    ours = public(name).tokenize(text, parse_special=True)
    assert ours == llama_cpp.tokenize(samples.public_path(name), text)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "bert-bge"])
def test_awkward_text_survives(name):
    tokenizer = public(name)
    assert tokenizer.tokenize("a\ud800b") == tokenizer.tokenize("a\ufffdb")
    for text in (" " * 1_000_000 + "x", "a" * 150_000):
        ids = tokenizer.tokenize(text)
        if name == "bert-bge":  # it has no token for spaces, nor for a word of more than 100 characters
            assert set(ids) == set(tokenizer.tokenize(text.strip()[:101]))
        else:
            assert tokenizer.detokenize(ids) == text


def test_control_tokens_are_parsed_only_on_request_from_any_thread():
    tokenizer = build(byte_level(["<c>", "<c>long"], ["<think>"]))
    expected = {True: [257, 256, 258], False: [*b"<c>long<c>", 258]}
    flags = [True, False] * 200
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda flag: tokenizer.tokenize("<c>long<c><think>", parse_special=flag), flags)
        assert list(results) == [expected[flag] for flag in flags]
    assert tokenizer.detokenize(expected[True]) == "<think>"
    assert tokenizer.detokenize(expected[True], special=True) == "<c>long<c><think>"


@pytest.mark.parametrize(
    "keys",
    [
        byte_level(["<+>"], merges=["< +", "<+ >", "<+> <+>"]),
        byte_level(["<+>"], pre="llama-bpe"),
        pieces(["<", "+", ">", "<+"], ["<+>"], add_space_prefix=False),
        pieces(["<", "+", ">"], ["<+>"], model="t5"),
    ],
    ids=["merges", "whole words", "SentencePiece", "Unigram"],
)
def test_no_model_spells_a_control_token(keys):
    tokenizer = build(keys)
    assert tokenizer.detokenize(tokenizer.tokenize("<+>")) == "<+>"


def test_a_turn_separator_of_the_user_defined_type_is_a_control_token():
    assert build(byte_level(user_defined=["<|user|>"])).tokenize("<|user|>") == [*b"<|user|>"]


def test_phi3_tokens_swallow_white_space():
    tokenizer = build(pieces(["▁", "a", "▁a"], ["<|user|>"]), **{"general.name": "Phi 3 Mini"})
    assert tokenizer.tokenize("<|user|>\na", parse_special=True) == [262, 261]


def test_gemma4_merges_pieces_and_falls_back_on_bytes():
    tokenizer = build(pieces(["▁", "a", "▁a"], model="gemma4", merges=["▁ a"], bos_token_id=1))
    assert tokenizer.tokenize("a aé", add_special=True) == [1, 260, 261, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.detokenize([261, 3 + 0xC3, 3 + 0xA9]) == " aé"


def test_pairs():
    assert public("bert-bge").tokenize_pair("a", "b") == ([101, 1037, 102, 1038, 102], [0, 0, 0, 1, 1])
    roberta = build(byte_level(["<s>", "</s>"], **ROBERTA))
    assert roberta.tokenize_pair("a", "b") == ([256, 97, 257, 257, 98, 257], [0] * 6)


ROBERTA = {
    "bos_token_id": 256,
    "eos_token_id": 257,
    "seperator_token_id": 257,
    "add_bos_token": True,
    "add_eos_token": True,
}


@pytest.mark.parametrize(
    ("controls", "keys", "expected"),
    [
        (["<|im_start|>", "<|im_end|>", "<|endoftext|>"], {}, {257, 258}),
        (
            ["<a>", "<b>", "<c>", "<d>"],
            {"eos_token_id": 256, "eot_token_id": 257, "eos_token_ids": [259]},
            {256, 257, 259},
        ),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {257, 258}),
        (["<|fim_prefix|>", "<|fim_pad|>"], {"eos_token_id": 2**32 - 1}, {257}),
    ],
)
def test_end_tokens(controls, keys, expected):
    assert build(byte_level(controls, **keys)).end_tokens == expected


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ({"pre": "novel"}, UnsupportedError, "novel"),
        ({"model": "novel"}, UnsupportedError, "novel"),
        ({"tokens": []}, ModelFileError, "empty"),
        ({"token_type": [1]}, ModelFileError, "1 token types"),
        ({"token_type": [9] * 256}, ModelFileError, "token_type"),
        ({"bos_token_id": 256}, ModelFileError, "bos_token_id"),
        ({"fim_pre_token_id": -2}, ModelFileError, "fim_pre_token_id"),
        ({"suppress_tokens": [256]}, ModelFileError, "suppress_tokens"),
        ({"merges": ["a b"]}, ModelFileError, "damaged"),
        ({"merges": ["absent b"]}, ModelFileError, "damaged"),
        ({"merges": ["ab"]}, ModelFileError, "damaged"),
        ({"model": "t5", "precompiled_charsmap": np.arange(64, dtype=np.uint8)}, ModelFileError, "charsmap"),
    ],
)
def test_a_bad_vocabulary_is_refused(keys, error, cause):
    with pytest.raises(error, match=cause):
        build(byte_level() | keys)


def test_bad_arguments_are_refused():
    tokenizer = build(byte_level())
    assert tokenizer.detokenize(np.array([104, 105])) == "hi"
    for token in (-1, 256, 1.0, "1", True, None):
        with pytest.raises(RequestError, match="not a token id"):
            tokenizer.detokenize([token])
    with pytest.raises(RequestError, match="bytes"):
        tokenizer.tokenize(b"hi")
