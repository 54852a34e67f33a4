"""What published vocabularies leave out or state wrongly."""

import pytest
from text.samples import build, byte_level, pieces, public, public_path

from puna.gguf import read_metadata
from puna.text.pretokenizers import PRETOKENIZERS, recognize


@pytest.mark.parametrize("name", ["deepseek-coder", "falcon", "gpt-2", "starcoder"])
def test_a_public_vocabulary_is_recognized(name):
    stated = read_metadata(public_path(name))["tokenizer.ggml.pre"]
    assert PRETOKENIZERS[recognize(public(name).vocabulary.tokens)] == PRETOKENIZERS[stated]


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_known_vocabulary_needs_no_pretokenizer_named(pre, caplog):
    keys = byte_level(merges=["1 2"], pre=pre)
    keys["tokens"][1] = "<fim_prefix>"  # StarCoder's, which takes digits one by one
    assert build(keys).tokenize("12") == [*b"12"] and not caplog.text


def test_an_unknown_vocabulary_that_names_no_pretokenizer_is_warned_of(caplog):
    assert build(byte_level(merges=["1 2"], pre=None)).tokenize("12") == [256]
    assert "pre-tokenizer" in caplog.text


def test_ollamas_gemma_adds_no_space_and_has_its_structure():
    normal = ["▁", "a", "▁a", "<start_of_turn>", "<start_of_image>", "<end_of_image>"]
    keys = pieces(normal)
    keys["tokens"][:3] = ["<pad>", "<eos>", "<bos>"]
    tokenizer = build(keys)
    parts = ["<start_of_turn>", "a", "<start_of_image>", "<end_of_image>", "a"]
    assert tokenizer.tokenize("".join(parts), parse_special=True) == [keys["tokens"].index(part) for part in parts]


def test_scores_that_are_only_ids_put_earlier_pieces_first():
    keys = pieces(["a", "b", "c", "ab", "bc"], add_space_prefix=False)
    numbered = build(keys | {"scores": list(map(float, range(len(keys["tokens"]))))})
    assert numbered.tokenize("abc") == [keys["tokens"].index(piece) for piece in ("ab", "c")]


def test_a_minor_token_past_the_vocabulary_is_warned_of(caplog):
    assert build(byte_level(padding_token_id=256)).vocabulary.roles == {}
    assert "padding_token_id" in caplog.text
