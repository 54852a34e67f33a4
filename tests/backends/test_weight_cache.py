"""The cache of repacked panels for a model that is larger than memory."""

import numpy as np
import pytest
from support.stepping import ids
from support.sweeps import sweep
from support.tiny import long

import puna
from puna.backends.cases import CASES, CompiledCase
from puna.backends.cpu import CpuBackend, weight_cache, weights
from puna.backends.cpu.target import choose
from puna.backends.cpu.weight_cache import WeightCache
from puna.engine import loading


def compiled(name, cache):
    (case,) = [case for case in CASES if str(case) == name]
    return CompiledCase(case, CpuBackend(choose(), 3, cache))


def held(cache):
    return sum(int((entry.cached.tags >= 0).sum()) * entry.cached.panels.shape[1] for entry in cache._entries)


@pytest.mark.parametrize(
    "name", sweep(["ExpertMatMul F16, an input each", "ExpertMatMul Q3_K", "MatMul F16", "MatMul Q4_K"], every=2)
)
def test_no_size_or_choice_of_experts_changes_a_bit(name):
    cache = WeightCache()
    whole = compiled(name, None)
    cached = compiled(name, cache)
    (entry,) = cache._entries
    random = np.random.default_rng(0)
    for _ in range(60):
        size = int(random.integers(entry.size * 1.2))
        entry.cached.uses[:] = random.integers(1000, size=entry.cached.uses.shape)
        cache.update(size)
        first = int(random.integers(100))
        spans = [range(first, first + random.choice([1, 2, 7, 300]))]  # the longest has two tiles for each panel
        np.testing.assert_array_equal(cached.run(spans), whole.run(spans))
        assert held(cache) <= size


def test_a_cached_panel_is_not_read_from_the_file_again():
    cache = WeightCache()
    case = compiled("MatMul F16", cache)
    cache.update(1 << 30)
    expected = case.run([range(5)])
    cache._entries[0].cached.source.data[:] = 0
    np.testing.assert_array_equal(case.run([range(5)]), expected)
    cache.update(0)
    assert expected.any() and not case.run([range(5)]).any()


@pytest.mark.parametrize("name", ["MatMul Q4_K", "ExpertMatMul F16"])
@pytest.mark.parametrize("share", [0.6, 1])
def test_preloading_fills_what_fits(name, share, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1)
    cache = WeightCache()
    case = compiled(name, cache)
    (entry,) = cache._entries
    cache.update(int(share * entry.size))
    cache.preload()
    assert (entry.cached.tags >= 0).sum() == entry.cached.capacity[0] > 0
    np.testing.assert_array_equal(case.run([range(20)]), compiled(name, None).run([range(20)]))


def test_the_experts_that_are_used_most_displace_the_others():
    cache = WeightCache()
    case = compiled("ExpertMatMul F16", cache)
    (entry,) = cache._entries
    per_expert = len(entry.cached.tags) // 5
    kept = []
    for token in range(4):
        entry.cached.uses[:] = 0
        for _ in range(weight_cache._STEPS_A_CHOICE + 1):
            cache.update(entry.size * 3 // 5)
            case.run([range(token, token + 1)])
        kept.append(set(entry.cached.tags[entry.cached.tags >= 0] // per_expert))
        assert kept[-1] == set(np.flatnonzero(entry.cached.uses))
    assert len(set(map(frozenset, kept))) > 1


def test_dense_weights_come_before_experts():
    cache = WeightCache()
    compiled("ExpertMatMul F16", cache)
    compiled("MatMul F16", cache)
    experts, dense = cache._entries
    cache.update(dense.size)
    assert (experts.cached.capacity[0], dense.cached.capacity[0]) == (0, len(dense.cached.tags))


@pytest.mark.parametrize("name", sweep(["llama", "qwen3next"], every=2))
def test_weights_give_back_what_the_kv_cache_needs(name, monkeypatch):
    path = long(name).gguf
    plan = puna.fit(path, context=1024)
    memory = int((plan.fixed - plan.weights // 2 + plan.cache) / 0.9)
    cache = WeightCache()
    monkeypatch.setattr(loading, "weight_cache_for", lambda plan: cache if plan.mapped else None)
    with puna.load(path) as model:
        expected = model.generate(ids(600), max_tokens=20, seed=1)
    with puna.load(path, memory=memory, context=1024) as model:
        kv_cache = model._runtime.engine._scheduler.kv_cache
        room = model.plan.resident_weights + model.plan.cache_budget
        model.generate(ids(5), max_tokens=2, cache=False)
        early = held(cache)
        reply = model.generate(ids(600), max_tokens=20, seed=1)
        assert reply.tokens == expected.tokens
        assert 0 < held(cache) <= min(early, room - kv_cache.used_bytes)
        assert early > model.plan.resident_weights
