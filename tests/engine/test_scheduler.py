"""What the scheduler reads, and when."""

import random

import pytest
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.sweeps import sweep
from support.tiny import DECODERS, GENERATORS, long

from puna.graph.layout import PAGE

each_family = pytest.mark.parametrize("name", sweep(GENERATORS, quick=["gemma2", "granitehybrid"]))


@each_family
@pytest.mark.parametrize("n", [4, 100])
def test_choices_share_their_prompt(name, n):
    engine = Stepper(long(name).gguf)
    reply = engine.generate(ids(600), n=n, max_tokens=5, temperature=2)
    assert engine.tokens_read <= 600 + n * 5
    assert len({tuple(choice.tokens) for choice in reply.choices}) > n // 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_tokens) == (600, n * 5, 0)
    assert bits(reply)[:3] == bits(engine.generate(ids(600), n=3, max_tokens=5, temperature=2, cache=False))


@each_family
def test_simultaneous_requests_share_their_prompt(name):
    engine = Stepper(long(name).gguf)
    calls = [engine.submit(ids(600), max_tokens=5) for _ in range(4)]
    engine.finish()
    assert engine.tokens_read <= 600 + 4 * 5
    assert [call.reply.usage.cached_tokens >= 599 for call in calls] == [False, True, True, True]


@pytest.mark.parametrize("name", DECODERS)
def test_simultaneous_requests_share_a_prefix(name):
    engine = Stepper(long(name).gguf)
    calls = [engine.submit(ids(300) + [100 + i] * 100) for i in range(4)]
    engine.finish()
    assert [call.reply.usage.cached_tokens for call in calls] == [0, 288, 288, 288]


def test_windowed_layers_keep_only_their_window():
    engine = Stepper(long("gemma2").gguf)
    engine.submit(ids(1500), max_tokens=300, cache=False)
    windowed, full = engine.kv_cache.page_pools
    while not engine.scheduler.idle:
        assert len(windowed.holders) <= 70 // PAGE + 2
        most = len(full.holders)
        engine.scheduler.step()
    assert most == -(-1800 // PAGE)


@pytest.mark.parametrize("name", DECODERS)
def test_a_long_prompt_stalls_neither_streams_nor_short_prompts(name):
    engine = Stepper(long(name).gguf)
    stream = engine.submit(ids(5, seed=1), max_tokens=100)
    engine.scheduler.step()
    big = engine.submit(ids(2000))
    small = engine.submit(ids(50, seed=2))
    for step in range(2, 12):
        engine.scheduler.step()
        assert len(stream.events) == step and small.events and not big.events
        assert sum(run.end - run.start for run in engine.steps[-1]) <= 128 + 2


@each_family
@pytest.mark.parametrize("steps", [0, 1, 6])
def test_cancelling_frees_the_work_within_a_step(name, steps):
    engine = Stepper(long(name).gguf)
    call = engine.submit(ids(1500), n=3, max_tokens=100, cache=False)
    for _ in range(steps):
        engine.scheduler.step()
    call.handle.cancelled = True
    ran = len(engine.steps)
    engine.scheduler.step()
    assert engine.scheduler.idle and len(engine.steps) == ran and engine.kv_cache.used_bytes == 0


def test_a_request_that_fails_leaves_the_others_alone():
    engine = Stepper(long("llama").gguf)
    bad = engine.submit(ids(1), n=2, logit_bias=dict.fromkeys(range(512), -1e300))
    good = engine.submit(ids(9))
    engine.finish()
    assert ["no token can be picked" in str(event) for event in bad.events] == [True]
    assert bits(good.reply) == bits(engine.generate(ids(9)))
    assert_no_leak(engine.kv_cache)


@each_family
@pytest.mark.parametrize(("seed", "room"), [(0, 1), (1, 2), (2, 6)])
def test_random_admit_cancel_fork_and_evict(name, seed, room):
    path = long(name).gguf
    chance = random.Random(seed)
    calls = []
    engine = Stepper(path, path if seed == 1 and name != "t5" else None, room, speculate=True, context=256)
    for _ in range(400):
        if (dice := chance.random()) < 0.15:
            prompt = ids(chance.choice([1, 64, 130, 255]), seed=chance.randrange(2)) + chance.choice([[], [7], [8]])
            options = {"n": chance.choice([1, 1, 3]), "max_tokens": chance.choice([1, 9, 90]), "seed": len(calls)}
            options["logit_bias"] = chance.choice([{}, {20: 30, 21: 29}])
            calls.append((engine.submit(prompt, cache=chance.random() < 0.8, **options), prompt, options))
        elif dice < 0.22 and calls:
            calls.pop(chance.randrange(len(calls)))[0].handle.cancelled = True
        elif dice < 0.25:
            engine.kv_cache._evict()
        engine.scheduler.step()
        assert engine.kv_cache.used_bytes <= engine.kv_cache.budget
    engine.finish()
    assert_no_leak(engine.kv_cache)
    plain = Stepper(path, context=256)
    for call, prompt, options in calls:
        assert bits(call.reply) == bits(plain.generate(prompt, cache=False, **options))
