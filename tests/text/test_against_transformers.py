import random

import pytest
from text import peers, samples

from puna.errors import ModelFileError
from puna.gguf import Metadata
from puna.text import Tokenizer

CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2", "google/flan-t5-small"]


@pytest.mark.parametrize(
    "name",
    ["byte_level", "llama", "gemma", "unigram", "wordpiece", *(pytest.param(n, marks=pytest.mark.real) for n in REAL)],
)
def test_random_text(name):
    theirs, metadata = peers.load(name)
    texts = [f"a{samples.random_text(seed, 30)}z" for seed in range(300)]
    assert Tokenizer(metadata).tokenize_many(texts, add_special=True) == theirs(texts)["input_ids"]


def test_a_pair():
    theirs, metadata = peers.load("wordpiece")
    expected = theirs("Why is the sky blue?", "Air scatters light.", return_token_type_ids=True)
    ours = Tokenizer(metadata).tokenize_pair("Why is the sky blue?", "Air scatters light.")
    assert ours == (expected["input_ids"], expected["token_type_ids"])


def test_a_corrupt_character_map_is_refused_or_harmless():
    _, metadata = peers.load("unigram")
    text = samples.random_text(0, 300) + "".join(map(chr, range(0x3400)))
    chance = random.Random(0)
    outcomes = set()
    for _ in range(60):
        charsmap = metadata[CHARSMAP].copy()
        for _ in range(3):
            charsmap[chance.randrange(len(charsmap))] = chance.randrange(256)
        try:
            assert Tokenizer(Metadata({**metadata, CHARSMAP: charsmap})).tokenize(text)
            outcomes.add("harmless")
        except ModelFileError:
            outcomes.add("refused")
    assert outcomes == {"harmless", "refused"}
