"""Real weights, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from support import relative_error
from support.edits import loaded_with

import puna
from puna import store

pytestmark = pytest.mark.real

QUESTION = "Why is the sky blue?"
ANSWERS = ["Air scatters short waves of light more than long ones.", "Herds graze on high grassland."]


def theirs(name, model_class, *texts, **inputs):
    batch = transformers.AutoTokenizer.from_pretrained(name)(*texts, return_tensors="pt", padding=len(texts[0]) == 2)
    with torch.no_grad():
        return batch, model_class.from_pretrained(name, dtype=torch.float32)(**batch, **inputs)


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    _, output = theirs(name, transformers.AutoModelForCausalLM, f"{QUESTION} {ANSWERS[0]}")
    with puna.load(f"{name}:f32") as model:
        assert relative_error(model.logits(f"{QUESTION} {ANSWERS[0]}"), output.logits[0].numpy()) < 1e-3


def test_minilm_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch, output = theirs(name, transformers.AutoModel, ANSWERS)
    sums = (output.last_hidden_state * batch.attention_mask[..., None]).sum(1).numpy()
    with puna.load(name) as model:
        assert relative_error(model.embed(ANSWERS), sums / np.linalg.norm(sums, axis=1, keepdims=True)) < 1e-3


def test_minilm_keeps_its_limit_in_a_file_that_has_lost_it_and_its_name():
    path = store.resolve("sentence-transformers/all-MiniLM-L6-v2").path
    with loaded_with(path, {"bert.max_seq_length": None, "general.name": "mine"}) as model:
        assert model.context == 256


def test_minilm_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    _, output = theirs(name, transformers.AutoModelForSequenceClassification, [QUESTION] * 2, ANSWERS)
    with puna.load(name) as model:
        assert relative_error(model.rerank(QUESTION, ANSWERS), output.logits[:, 0].numpy()) < 1e-3


@pytest.mark.slow
def test_flan_t5():
    name = "google/flan-t5-small"
    source = "Translate to German: The house is wonderful."
    with puna.load(name) as model:
        reply = model.generate(source, temperature=0)
        written = [0, *reply.tokens[:-1]]
        logits = model.logits(written, source=source)
    _, output = theirs(name, transformers.AutoModelForSeq2SeqLM, source, decoder_input_ids=torch.tensor([written]))
    assert relative_error(logits, output.logits[0].numpy()) < 1e-3
    assert reply.tokens == output.logits[0].argmax(1).tolist() and reply.text.startswith("Das Haus")


@pytest.mark.slow
def test_gpt2():
    name = "openai-community/gpt2"
    _, output = theirs(name, transformers.AutoModelForCausalLM, f"{QUESTION} {ANSWERS[0]}")
    with puna.load(name) as model:
        assert relative_error(model.logits(f"{QUESTION} {ANSWERS[0]}"), output.logits[0].numpy()) < 1e-3


@pytest.mark.slow
def test_xlm_roberta():
    name = "FacebookAI/xlm-roberta-base"
    text = "Warum ist der Himmel blau? 天空为什么是蓝色的"
    _, output = theirs(name, transformers.AutoModel, text)
    with puna.load(name) as model:
        (states,) = model.embed(text, pooling="none", normalize=False)
    assert relative_error(states, output.last_hidden_state[0].numpy()) < 1e-3
