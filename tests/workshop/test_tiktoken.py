"""Kimi's folders have a tiktoken model in place of tokenizer.json."""

import base64
import json
import shutil

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from support import llama_cpp, vocabularies
from support.tiny import tiny
from tiktoken._educational import bpe_train

import puna
from puna.gguf import read
from puna.text.pretokenizers import PRETOKENIZERS
from puna.workshop.convert.api import convert
from puna.workshop.convert.folder import descriptions

(PATTERN,) = PRETOKENIZERS["kimi-k2"].patterns
TEXT = " ".join([*vocabularies.CORPUS, "天空为什么是蓝色的", "aaaaaaa       ======="])
SPECIAL = {"[BOS]": 480, "[EOS]": 481, "<|im_end|>": 483, "<think>": 490}


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """A folder, and tiktoken's own reading of its table."""
    ranks = bpe_train(TEXT, 480, r" ?\w+|\W+", visualise=None)
    folder = shutil.copytree(tiny("deepseek2").folder, tmp_path_factory.mktemp("kimi") / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization_kimi.py").touch()
    lines = [f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines) + "\n", "utf-8-sig")
    added = {id: {"content": text, "special": text != "<think>"} for text, id in SPECIAL.items()}
    options = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    convert(folder, folder / "model.gguf", "f32")
    return folder, tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=SPECIAL)


def test_text_is_cut_as_tiktoken_cuts_it(kimi):
    folder, theirs = kimi
    ours = puna.load_tokenizer(folder / "model.gguf")

    @given(st.lists(st.sampled_from([*TEXT.split(), *SPECIAL, *" a=\n"]) | st.text(TEXT, max_size=4)).map("".join))
    @settings(derandomize=True, deadline=None)
    def check(text):
        assert ours.tokenize(text, parse_special=True) == theirs.encode(text, allowed_special="all")

    check()
    assert (ours.bos, ours.add_bos) == (SPECIAL["[BOS]"], False)


def test_llama_cpp_reads_the_vocabulary(kimi):
    folder, theirs = kimi
    assert read(folder / "model.gguf").metadata["tokenizer.ggml.pre"] == "kimi-k2"
    assert llama_cpp.tokenize(folder / "model.gguf", TEXT) == theirs.encode(TEXT)


def test_the_table_is_among_the_files_to_download():
    assert descriptions(["tiktoken.model", "tokenization_kimi.py", "x.py"]) == [
        "tiktoken.model",
        "tokenization_kimi.py",
    ]


@pytest.mark.parametrize("line", ["YQ==", "YQ== one", "Y!Q 1", "YQ== -1", "YQ== 99999", "YWFh" * 400 + " 1"])
def test_a_damaged_table_is_named(kimi, line, tmp_path):
    folder = shutil.copytree(kimi[0], tmp_path / "model")
    (folder / "tiktoken.model").write_text(line)
    with pytest.raises(puna.ModelFileError, match=r"tiktoken\.model"):
        convert(folder, tmp_path / "model.gguf")
