"""RWKV's tokenizer, from its text file to token ids."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import llama_cpp, vocabularies
from support.tiny import tiny
from support.variants.rwkv import TOKENS

import puna
from puna.gguf import Metadata, read_metadata
from puna.text import Tokenizer
from puna.text.rwkv import escape, unescape
from puna.workshop.convert import rwkv_vocabulary

TEXT = " ".join(vocabularies.CORPUS) + "\n\n\n\\n\\x41 '\" \t\t\t      語誰é 🦙 <b> <s> [PAD500] The."


@pytest.fixture(scope="module")
def tokenizer():
    return puna.load_tokenizer(tiny("rwkv7").gguf)


def test_agrees_with_llama_cpp(tokenizer):
    text = TEXT.replace("<s>", "").replace("[PAD500]", "")  # llama.cpp lets plain text spell these
    assert tokenizer.tokenize(text, add_special=True) == llama_cpp.tokenize(tiny("rwkv7").gguf, text)


def test_every_token_has_the_bytes_of_its_line(tokenizer):
    assert [tokenizer.piece(i) for i in range(1, len(TOKENS) + 1)] == TOKENS
    assert tokenizer.end_tokens == {0, TOKENS.index(b"\n\n") + 1}


def test_plain_text_spells_no_special_token(tokenizer):
    ids = tokenizer.tokenize(TEXT)
    assert tokenizer.detokenize(ids) == TEXT and 0 not in ids
    assert tokenizer.tokenize("<s>", parse_special=True) == [0]
    assert tokenizer.tokenize("\ud800") == tokenizer.tokenize("\ufffd")


@settings(derandomize=True, deadline=None)
@given(st.binary())
def test_escaping_loses_nothing(token):
    assert unescape(escape(token)) == token


@pytest.mark.parametrize(("index", "text"), [(1, "ab"), (300, "a" * 257)])
def test_a_missing_byte_or_an_overlong_token_is_refused(index, text):
    values = dict(read_metadata(tiny("rwkv7").gguf))
    values["tokenizer.ggml.tokens"] = [text if i == index else x for i, x in enumerate(values["tokenizer.ggml.tokens"])]
    with pytest.raises(puna.ModelFileError, match="vocabulary is damaged"):
        Tokenizer(Metadata(values))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    clean = tiny("rwkv7").folder / rwkv_vocabulary.NAME
    other = tmp_path / "other.txt"
    other.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert rwkv_vocabulary.describe(other, 512) == rwkv_vocabulary.describe(clean, 512)


@pytest.mark.parametrize("line", ["1 a 1", "1 'a'+'b' 2", r"1 '\ud800' 3", "1 b'é' 2", "0 'a' 1", "512 'a' 1"])
def test_a_bad_line_is_refused(line, tmp_path):
    (tmp_path / "bad.txt").write_text(line, encoding="utf-8")
    with pytest.raises(puna.ModelFileError, match=r"bad\.txt"):
        rwkv_vocabulary.describe(tmp_path / "bad.txt", 512)
