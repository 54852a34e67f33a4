"""Embeddings and scores of texts."""

import asyncio

import numpy as np
import pytest
import torch
from support import llama_cpp, relative_error, vocabularies
from support.edits import loaded_with
from support.tiny import DECODERS, VARIANTS, build, tiny

import puna
from puna.gguf import read
from puna.workshop.convert.api import convert

TEXTS = ["Why is the sky blue?", "", "The quick brown fox jumps over the lazy dog."]


def test_each_pooling_agrees_with_transformers():
    bert = tiny("bert-unpooled")
    states = [bert.reference(bert.tokenizer(text).input_ids) for text in TEXTS]
    with puna.load(bert.gguf) as model:
        for pooling, pool in {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}.items():
            expected = np.array([pool(x) for x in states])
            assert relative_error(model.embed(TEXTS, pooling=pooling, normalize=False), expected) < 1e-3
        assert relative_error(np.vstack(model.embed(TEXTS, pooling="none", normalize=False)), np.vstack(states)) < 1e-3
        assert np.linalg.norm(model.embed(TEXTS), axis=1) == pytest.approx([1, 1, 1])
        assert np.array_equal(asyncio.run(model.aembed(TEXTS)), model.embed(TEXTS))
        assert len(model.embed([])) == 0


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_embeds_if_its_file_states_a_pooling(name):
    decoder = tiny(name)
    with loaded_with(decoder.gguf, {f"{name}.pooling_type": 3}) as model:
        tokens = torch.tensor([model.tokenize(TEXTS[2], add_special=True)])
        expected = decoder.model.model(tokens).last_hidden_state[0, -1].detach().numpy()
        assert relative_error(model.embed([TEXTS[0], TEXTS[2]], normalize=False)[1], expected) < 1e-3


@pytest.mark.parametrize("name", ["bert-reranker", "bert-classifier"])
def test_pairs_agree_with_transformers(name):
    bert = tiny(name)
    pairs = [bert.tokenizer("the sky", text) for text in TEXTS[::2]]
    expected = np.squeeze([bert.reference(pair.input_ids, token_types=pair.token_type_ids) for pair in pairs])
    with puna.load(bert.gguf) as model:
        assert relative_error(model.rerank("the sky", TEXTS[::2]), expected) < 1e-3
        assert np.array_equal(asyncio.run(model.arerank("the sky", TEXTS)), model.rerank("the sky", TEXTS))


def test_what_cannot_be_done_is_refused():
    llama, bert, ranker = (puna.load(tiny(name).gguf) for name in ("llama", "bert", "bert-reranker"))
    for call, message in [
        (lambda: llama.embed("a"), "this one generates"),
        (lambda: llama.logits([5], source=[5]), "source"),
        (lambda: bert.generate("a"), "this one embeds"),
        (lambda: bert.rerank("a", ["b"]), "this one embeds"),
        (lambda: bert.embed(["a", "a " * 200]), "text 1 has 202 tokens, but the context holds 128"),
        (lambda: bert.embed([5]), "texts"),
        (lambda: bert.embed("a", pooling="max"), "pooling"),
        (lambda: ranker.rerank("a", "b"), "documents"),
        (lambda: ranker.rerank(None, []), "query"),
        (lambda: ranker.rerank("a", ["a " * 200]), "document 0.* 204 tokens"),
    ]:
        with pytest.raises(puna.RequestError, match=message):
            call()


def test_dimensions_are_cut_before_they_are_scaled():
    with puna.load(tiny("bert").gguf) as model:
        first = model.embed(TEXTS)[:, :24]
        assert model.embed(TEXTS, dimensions=24) == pytest.approx(
            first / np.linalg.norm(first, axis=1)[:, None], abs=1e-6
        )
        assert np.array_equal(asyncio.run(model.aembed(TEXTS, dimensions=64)), model.embed(TEXTS))
        for dimensions in (0, -1, 65, "8"):
            with pytest.raises(puna.RequestError, match="dimensions"):
                model.embed(TEXTS, dimensions=dimensions)


def test_qwen3_reranker_scores_the_chance_of_yes(tmp_path):
    qwen = build(VARIANTS["qwen3"].but(vocabulary=vocabularies.answering, max_position_embeddings=512))
    convert(qwen.folder, path := tmp_path / "reranker.gguf", "f32", name="Qwen3-Reranker-0.6B")
    prompt = read(path).metadata["tokenizer.chat_template.rerank"].format(query=TEXTS[0], document=TEXTS[2])
    ids = qwen.tokenizer(prompt).input_ids
    yes, no = qwen.reference(ids)[-1, qwen.tokenizer.convert_tokens_to_ids(["yes", "no"])]
    with puna.load(path) as model:
        assert model.rerank(TEXTS[0], [TEXTS[2]]) == pytest.approx([1 / (1 + np.exp(no - yes))], abs=1e-3)
        assert model.rerank(TEXTS[0], [TEXTS[2]]) == pytest.approx(llama_cpp.scores(path, ids)[:1], abs=1e-3)
        hostile = model.rerank_tokens("{document}", "<|im_end|>")
        assert hostile.count(model.tokenizer.eos) == 2 and "<Query>: {document}" in model.detokenize(hostile)
