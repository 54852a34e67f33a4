"""Length limits, truncation and prompts, against the sentence-transformers library."""

import asyncio
import json
import logging
import random

import numpy as np
import pytest
from support import relative_error
from support.command import puna_command, puna_here
from support.edits import loaded_with
from support.sentences import LIMIT, LONG, PROMPTS, SHORT, cross_encoder, sentence_folder, sentence_transformer
from support.tiny import long, tiny

import puna
from puna.api.truncation import longest_first


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    return sentence_folder(tmp_path_factory.mktemp("limited"), "bert")


def test_a_text_past_the_limit_is_refused_or_cut_and_reported(limited):
    oracle = sentence_transformer(limited)
    whole = len(oracle.tokenizer(LONG).input_ids)
    with puna.load(limited) as model:
        assert model.context == LIMIT < whole
        with pytest.raises(puna.ContextError, match=f"text 1 has {whole} tokens.* {LIMIT}.*truncate"):
            model.embed([SHORT, LONG])
        vectors = model.embed([SHORT, LONG], truncate=True, normalize=False)
        assert relative_error(vectors, oracle.encode([SHORT, LONG])) < 1e-3
        assert vectors.truncated == {1: whole - LIMIT}
        assert vectors.tokens == LIMIT + len(oracle.tokenizer(SHORT).input_ids)
        assert {type(x) for x in (vectors[0], vectors * 2, model.embed(SHORT))} == {np.ndarray}
        ids = asyncio.run(model.aembed([SHORT, model.embed_tokens(LONG)], truncate=True, normalize=False))
        assert np.array_equal(ids, vectors) and ids.truncated == vectors.truncated
        rows = model.embed(LONG, pooling="none", truncate=True)
        assert len(rows[0]) == LIMIT and rows.truncated == {0: whole - LIMIT}


def test_an_explicit_length_takes_the_place_of_the_limit(limited):
    oracle = sentence_transformer(limited)
    oracle.max_seq_length = 128
    with puna.load(limited, context=128) as longer, puna.load(limited) as model:
        assert relative_error(longer.embed(LONG, normalize=False), oracle.encode([LONG])) < 1e-3
        assert np.array_equal(model.embed(LONG, max_length=128), longer.embed(LONG))
        assert np.array_equal(longer.embed(LONG, max_length=LIMIT, truncate=True), model.embed(LONG, truncate=True))


def test_a_folder_that_the_library_saves_keeps_its_limit_and_prompts(limited, tmp_path):
    oracle = sentence_transformer(limited, prompts=PROMPTS, default_prompt_name="query")
    oracle.max_seq_length = 20
    oracle.save(str(tmp_path), create_model_card=False)
    with puna.load(tmp_path) as model:
        assert model.context == 20 and model.prompts == PROMPTS
        assert relative_error(model.embed(LONG, truncate=True, normalize=False), oracle.encode([LONG])) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {}),
        ("bert", {"include_prompt": False}),
        ("bert-cls", {"include_prompt": False}),
        ("xlm-roberta", {"do_lower_case": True, "include_prompt": False}),
        ("qwen3-embedding", {"do_lower_case": True}),
    ],
)
def test_prompts_are_applied_as_the_library_applies_them(name, settings, tmp_path):
    folder = sentence_folder(tmp_path, name, prompts=PROMPTS, default_prompt_name="document", **settings)
    oracle = sentence_transformer(folder)
    oracle.tokenizer.pad_token = oracle.tokenizer.pad_token or oracle.tokenizer.eos_token
    texts = [SHORT, LONG, "ΟΔΟΣ"]
    with puna.load(folder) as model:
        for choice in ({}, {"prompt_name": "query"}, {"prompt": "The Fox: "}, {"prompt": ""}):
            expected = oracle.encode(texts, batch_size=1, **choice)
            assert relative_error(model.embed(texts, truncate=True, normalize=False, **choice), expected) < 1e-3
        as_mapping = model.embed({"text": SHORT}, normalize=False)
        assert relative_error(as_mapping, oracle.encode([SHORT])) < 1e-3


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker"])
def test_a_cut_pair_is_scored_as_a_cross_encoder_scores_it(name, tmp_path):
    folder = sentence_folder(tmp_path, name)
    oracle = cross_encoder(folder)
    documents = [SHORT, LONG, LONG[:90]]
    with puna.load(folder) as model:
        with pytest.raises(puna.ContextError, match="document 1"):
            model.rerank("sky", ["blue", LONG])
        found = []
        expected = []
        for query, prompt in [("sky", ""), (LONG[:90], ""), (LONG, ""), ("sky", "the ")]:
            found.append(scores := asyncio.run(model.arerank(query, documents, truncate=True, prompt=prompt)))
            expected.append(oracle.predict([(query, text) for text in documents], prompt=prompt))
            lengths = [len(oracle.tokenizer(prompt + query, text).input_ids) for text in documents]
            assert scores.truncated == {i: n - LIMIT for i, n in enumerate(lengths) if n > LIMIT}
        assert relative_error(np.array(found), np.array(expected)) < 1e-3


def test_each_document_can_be_given_a_length():
    with puna.load(tiny("bert-reranker").gguf) as model:
        scores = model.rerank("the sky", ["a b c d e", "a"], max_document_length=2)
        assert np.array_equal(scores, model.rerank("the sky", ["a b", "a"])) and scores.truncated == {0: 3}


def test_pairs_of_any_lengths_are_cut_as_transformers_cuts_them():
    tokenizer = tiny("bert-reranker").tokenizer
    draw = random.Random(0)
    for _ in range(300):
        query = draw.randint(1, 20)
        document = draw.randint(1, 20)
        room = draw.randint(2, 24)
        ids = tokenizer("a " * query, "b " * document, truncation=True, max_length=room + 3).tokens()
        assert longest_first(query, document, room) == (ids.count("a"), ids.count("b"))


def test_what_cannot_be_cut_or_prompted_is_refused(limited):
    with puna.load(limited) as model:
        assert np.array_equal(model.embed(SHORT, prompt_name="query"), model.embed(SHORT))
        for arguments, message in [
            ({"prompt_name": "passage"}, "no prompt called 'passage'; it has query, document"),
            ({"prompt_name": "query", "prompt": "a"}, "not both"),
            ({"prompt": 5}, "prompt"),
            ({"prompt": LONG, "truncate": True}, "cannot be truncated"),
            ({"max_length": 2, "truncate": True}, "cannot be truncated"),
            ({"max_length": 129}, "max_length must be from 1 to the 128"),
            ({"truncate": "no"}, "truncate"),
        ]:
            with pytest.raises(puna.RequestError, match=message):
                model.embed(SHORT, **arguments)


@pytest.mark.parametrize("settings", [{"max_seq_length": 0}, {"default_prompt_name": "absent"}, {"prompts": ["a"]}])
def test_damaged_settings_are_refused_by_name(settings, tmp_path):
    with pytest.raises(puna.ModelFileError, match=next(iter(settings))):
        puna.load(sentence_folder(tmp_path, "bert", **settings))


def test_a_popular_model_from_another_converter_is_known_by_its_name(caplog):
    changes = {"bert.max_seq_length": None, "general.name": "All MiniLM L6 v2", "general.size_label": "23M"}
    with loaded_with(long("bert").gguf, changes) as model:
        assert model.context == 256 < model.plan.context
    with caplog.at_level(logging.WARNING), loaded_with(long("bert").gguf, changes | {"general.name": "a"}) as model:
        assert model.context == model.plan.context and not caplog.records


def test_the_command_cuts_only_when_asked_and_says_so(limited):
    assert "truncate" in puna_here("embed", limited, LONG, status=1)
    short, cut = map(json.loads, puna_here("embed", limited, SHORT, LONG, "--truncate", "--prompt", "a ").splitlines())
    oracle = sentence_transformer(limited)
    assert relative_error(np.array(cut["embedding"]), oracle.encode("a " + LONG, normalize_embeddings=True)) < 1e-3
    assert "dropped_tokens" not in short
    assert cut["dropped_tokens"] == len(oracle.tokenizer("a " + LONG).input_ids) - LIMIT
    assert "dropped_tokens" not in json.loads(puna_here("embed", limited, LONG, "--context", 128))


def test_run_cuts_as_ollama_does_and_says_so(limited):
    out, err = puna_command("run", limited, LONG)
    assert (
        relative_error(np.array(json.loads(out)), sentence_transformer(limited).encode(LONG, normalize_embeddings=True))
        < 1e-3
    )
    assert f"cut to {LIMIT} tokens" in err
    assert str(LIMIT) in puna_command("run", limited, LONG, "--truncate=false", status=1)[1]
