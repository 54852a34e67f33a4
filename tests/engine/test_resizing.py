"""The KV cache's budget changes while requests run, and no reply does."""

import pytest
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.tiny import long


@pytest.mark.parametrize("drafts", [False, True])
def test_a_smaller_cache_preempts_and_a_larger_one_goes_on(drafts):
    path = long("llama").gguf
    prompts = [ids(300, seed) for seed in range(3)]
    alone = Stepper(path)
    engine = Stepper(path, draft=path if drafts else None, room=1)
    calls = [engine.submit(prompt, max_tokens=40) for prompt in prompts]
    for _ in range(4):
        engine.scheduler.step()
    needs = engine.scheduler.cache_needs()
    assert len(needs) == 3 and sum(needs) >= engine.kv_cache.used_bytes / engine.kv_cache.full_budget > max(needs)

    for share in (max(needs), max(needs) / 2, 0):
        engine.scheduler.resize_cache(share)
        for _ in range(3):
            assert engine.kv_cache.used_bytes <= round(share * engine.kv_cache.full_budget)
            engine.scheduler.step()
    assert not any(None in call.events for call in calls)

    while not engine.scheduler.idle:  # what the largest job asks for is enough to finish them all
        engine.scheduler.resize_cache(max(engine.scheduler.cache_needs()))
        engine.scheduler.step()
    assert [bits(call.reply) for call in calls] == [bits(alone.generate(each, max_tokens=40)) for each in prompts]
    assert_no_leak(engine.kv_cache)
