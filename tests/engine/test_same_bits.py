"""How a reply is computed never changes its log-probabilities."""

from functools import cache

import numpy as np
import pytest
from support import relative_error
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.sweeps import sweep
from support.tiny import DECODERS, GENERATORS, long

import puna

PROMPT = ids(600)  # longer than a step, an attention block and a page
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1.2, "repeat_penalty": 1.05, "frequency_penalty": 0.01, "dry_multiplier": 0.01}
FEW_TOKENS = dict.fromkeys([20, 21], 30)  # so that the reply repeats itself, but not always

each_family = pytest.mark.parametrize("name", sweep(GENERATORS, quick=["gemma2", "granitehybrid"]))
each_sampling = pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])


@cache
def plain(name, kv_type="f16"):
    return Stepper(long(name).gguf, threads=1, kv_type=kv_type)


def alone(name, prompt, kv_type="f16", **options):
    return bits(plain(name, kv_type).generate(prompt, cache=False, **options))


def logits(model, name):
    return model.logits(PROMPT, source=PROMPT[::-1] if name == "t5" else None)


@each_family
def test_long_prompts_agree_with_transformers(name):
    expected = long(name).reference(*((PROMPT[::-1], PROMPT) if name == "t5" else (PROMPT,)))
    with puna.load(long(name).gguf) as model:
        assert relative_error(logits(model, name), expected) < 1e-3


@each_family
@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q4_0"])
def test_threads_and_chunks(name, kv_type):
    results = []
    for threads, chunk in [(1, 512), (2, 512), (3, 37), (2, 1)]:
        with puna.load(long(name).gguf, threads=threads, kv_type=kv_type) as model:
            model._runtime.engine._scheduler.runner.step_tokens = chunk
            results.append(logits(model, name).tobytes())
    assert len(set(results)) == 1


@each_family
def test_a_quantized_cache_loses_only_what_its_rounding_does_in_numpy(name):
    """A value at the edge of two codes may round either way, so the two agree only to a part of that loss."""
    exact = logits(puna.load(long(name).gguf), name)
    losses = []
    for kv_type in ("q8_0", "q4_0"):
        ours = logits(puna.load(long(name).gguf, kv_type=kv_type), name)
        reference = logits(puna.load(long(name).gguf, kv_type=kv_type, device="reference"), name)
        losses.append(relative_error(reference, exact))
        assert relative_error(ours, reference) < losses[-1] / 10
    assert 0 < losses[0] < min(0.05, losses[1] / 3) and losses[1] < 0.3


@each_family
def test_weights_mapped_from_the_file(name, caplog):
    path = long(name).gguf
    plan = puna.fit(path)
    with puna.load(path, memory=int(((96 << 20) + plan.scratch + plan.cache + 1000) / 0.9)) as mapped:
        assert mapped.plan.mapped and "read from the file" in caplog.text
        assert np.array_equal(logits(mapped, name), logits(puna.load(path), name))


@each_family
@each_sampling
def test_among_eight_others(name, options):
    engine = Stepper(long(name).gguf)
    prompts = [PROMPT, *(ids(3 + 45 * i, seed=i + 1) for i in range(8))]
    calls = [engine.submit(prompt, max_tokens=30, **options) for prompt in prompts]
    engine.finish()
    assert max(map(len, engine.steps)) == 9
    assert [bits(call.reply) for call in calls] == [alone(name, p, max_tokens=30, **options) for p in prompts]


@each_family
@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q4_0"])
@each_sampling
def test_after_a_cache_hit(name, kv_type, options):
    engine = Stepper(long(name).gguf, kv_type=kv_type)
    first = engine.generate(PROMPT, **options)
    later = [PROMPT] if name == "t5" else [PROMPT, PROMPT + first.tokens + [7], PROMPT[:-1] + ids(9, seed=1)]
    for prompt in later:
        reply = engine.generate(prompt, **options)
        whole = prompt[: len(PROMPT)] == PROMPT  # otherwise only whole blocks are shared
        assert reply.usage.cached_tokens >= (len(PROMPT) - 1 if whole else len(PROMPT) // 16 * 16)
        assert bits(reply) == alone(name, prompt, kv_type, **options)


@each_family
@each_sampling
def test_with_drafts_from_the_text(name, options):
    engine = Stepper(long(name).gguf, speculate=True)
    prompts = [ids(n, seed=n) for n in (3, 60, 250, 500)]
    options = {"max_tokens": 150, "logit_bias": FEW_TOKENS, **options, "frequency_penalty": 0.1}
    calls = [engine.submit(prompt, **options) for prompt in prompts]
    engine.finish()
    assert 0 < sum(call.reply.usage.drafted_tokens for call in calls) < engine.tokens_drafted
    assert [bits(call.reply) for call in calls] == [alone(name, prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("name", DECODERS)
@each_sampling
def test_with_a_draft_model(name, options):
    # The model drafts for itself, and is sometimes wrong because drafts ignore the bias.
    engine = Stepper(long(name).gguf, draft=long(name).gguf)
    options = {"max_tokens": 80, "logit_bias": dict.fromkeys(range(0, 512, 5), -9), "presence_penalty": 0.3, **options}
    calls = [engine.submit(prompt, **options) for prompt in (PROMPT, ids(3))]
    engine.finish()
    assert 10 < sum(call.reply.usage.drafted_tokens for call in calls) < engine.tokens_drafted
    assert [bits(call.reply) for call in calls] == [alone(name, prompt, **options) for prompt in (PROMPT, ids(3))]
    assert_no_leak(engine.scheduler._speculator._drafter._runner.kv_cache)


@each_family
@each_sampling
@pytest.mark.parametrize("speculate", [False, True])
def test_when_memory_is_short_and_prompts_are_read_again(name, options, speculate):
    engine = Stepper(long(name).gguf, context=700, room=1.2, speculate=speculate)
    prompts = [ids(20 + i, seed=i) for i in range(5)]
    options = {"max_tokens": 600, "logit_bias": FEW_TOKENS, **options}
    calls = [engine.submit(prompt, **options) for prompt in prompts]
    engine.finish()
    assert any(run.end - run.start > 30 for runs in engine.steps for run in runs)
    assert [bits(call.reply) for call in calls] == [alone(name, prompt, **options) for prompt in prompts]


TEXTS = [" ".join(["the sky is blue and a dog runs"] * n) + f" {i}" for i, n in enumerate([1, 40, 2, 70, *[3] * 70])]


@pytest.mark.parametrize("name", ["bert", "bert-cls", "t5encoder"])
def test_embeddings_alone_and_batched(name):
    with puna.load(long(name).gguf, threads=1) as one, puna.load(long(name).gguf, threads=3) as many:
        assert np.array_equal(many.embed(TEXTS), np.vstack([one.embed(text) for text in TEXTS]))


def test_scores_alone_and_batched():
    with puna.load(long("bert-reranker").gguf) as model:
        assert model.rerank("why", TEXTS).tolist() == [model.rerank("why", [text])[0] for text in TEXTS]
