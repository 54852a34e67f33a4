"""A long text is tokenized in chunks, which must give the tokens of the whole."""

import pytest
from text import samples
from text.samples import build, byte_level, public
from text.test_tokenizer import PUBLIC

from puna import quota
from puna.errors import ContextError
from puna.text import chunks
from puna.text.pretokenizers import PRETOKENIZERS

SPANNING = ["Ġ Ġ", "ĠĠ ĠĠ", ". Ċ", "Ċ Ċ", "t h", "th e", "the Ġ", "Ġ the", "1 2", "12 3", "a Ġ", "aĠ a"]
UNIGRAM = {"model": "t5", "tokens": ["<pad>", "</s>", "<unk>", "▁", "▁the", "the", *"athe7.\n", "▁▁"]}


def assert_same_in_chunks(tokenizer, monkeypatch):
    runs = [" " * 700, "." * 301 + "\n", "123" * 200 + "1", "\n" * 333, "a a a a "]
    text = samples.random_text(1, 1500, [*samples.ASCII, *samples.UNCASED, *samples.CASED] * 4 + runs)
    monkeypatch.setattr(chunks, "CHUNK_LENGTH", len(text) + 1)
    whole = tokenizer.tokenize(text)
    monkeypatch.setattr(chunks, "CHUNK_LENGTH", 50)
    assert tokenizer.tokenize(text) == whole
    assert [id_ for ids in tokenizer.tokenize_lazily([text, text]) for id_ in ids] == 2 * whole


@pytest.mark.parametrize("name", PUBLIC)
def test_public_vocabularies(name, monkeypatch):
    assert_same_in_chunks(public(name), monkeypatch)


@pytest.mark.parametrize("pre", {row: name for name, row in PRETOKENIZERS.items() if row.byte_level}.values())
def test_every_pretokenizer(pre, monkeypatch):
    assert_same_in_chunks(build(byte_level(merges=SPANNING, pre=pre)), monkeypatch)


@pytest.mark.parametrize("collapses", [True, False])
def test_a_chunk_is_not_taken_for_a_beginning(collapses, monkeypatch):
    count = len(UNIGRAM["tokens"])
    kinds = [samples.CONTROL, samples.CONTROL, samples.UNKNOWN] + [samples.NORMAL] * (count - 3)
    keys = UNIGRAM | {"token_type": kinds, "scores": [-1.0] * count}
    assert_same_in_chunks(build(keys, add_space_prefix=True, remove_extra_whitespaces=collapses), monkeypatch)


class Watching(quota.Quota):
    held = most = reached = 0

    def charge(self, size):
        self.held += size
        self.most = max(self.most, self.held)

    def check_tokens(self, count):
        self.reached = count
        if count > 200_000:
            raise ContextError("too long")


@pytest.mark.parametrize("unit", ["word ", "a", " ", "<c>"])
def test_tokenizing_stops_at_the_quota_and_gives_back_its_memory(unit):
    token = quota.current.set(watching := Watching())
    try:
        with pytest.raises(ContextError):
            build(byte_level(["<c>"])).tokenize(unit * 5_000_000, parse_special=True)
    finally:
        quota.current.reset(token)
    assert watching.reached <= 200_000 + chunks.MAX_RUN
    assert 0 == watching.held < watching.most < 48 << 20
