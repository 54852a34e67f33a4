"""The memory plan."""

import pytest
from support.stepping import ids
from support.tiny import long
from support.variants import LONG

import puna
from puna import system


def test_the_plan_counts_weights_and_cache():
    model = long("llama")
    plan = puna.fit(model.gguf)
    small = puna.fit(model.gguf, kv_type="q4_0", context=LONG // 2)
    assert plan.weights == sum(4 * x.numel() for x in model.model.parameters() if x.ndim == 2)
    assert plan.cache == LONG * 2 * 2 * 32 * 2  # tokens, layers, keys and values, width, bytes
    assert small.cache == plan.cache // 2 * 18 // 64
    assert (plan.context, plan.wanted_context, plan.mapped) == (LONG, LONG, False)
    assert plan.weights + plan.scratch + plan.cache_budget < plan.available


def test_the_context_shrinks_to_fit_and_says_so(caplog):
    path = long("llama").gguf
    plan = puna.fit(path)
    with puna.load(path, memory=int(((96 << 20) + plan.scratch + plan.cache // 2 + 1000) / 0.9)) as model:
        assert model.context == LONG // 2 and f"{LONG // 2} tokens, not {LONG}" in caplog.text
        assert model.generate(ids(1000), ignore_eos=True).finish_reason == "length"


def test_too_little_memory_or_too_long_a_context_is_refused():
    with pytest.raises(puna.ResourceError, match="only 50 MiB"):
        puna.fit(long("llama").gguf, memory=50 << 20)
    with pytest.raises(puna.RequestError, match=f"9999 .* {LONG}"):
        puna.fit(long("llama").gguf, context=9999)


@pytest.mark.parametrize(("limit", "used"), [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")])
def test_a_control_group_limits_the_memory(limit, used, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_cgroup_folders", lambda controller: [tmp_path])
    (tmp_path / "memory.stat").write_text(f"file 700\n{used} 100\n")
    (tmp_path / limit).write_text("1000\n")
    assert system.available_memory() == 900
    (tmp_path / limit).write_text("max\n")
    assert system.available_memory() > 1000
