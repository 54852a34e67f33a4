"""The KV cache against a model in which each token's key, and each recurrent state, is a hash of all tokens so far."""

import random
from collections import Counter

import numpy as np
import pytest
from support.stepping import assert_no_leak

from puna.graph.layout import PAGE, Layout
from puna.graph.step import NONE
from puna.state.kv_cache import KVCacheManager, bytes_for

STEP = 100
CONTEXT = 500


def layout_of(windows, recurrent):
    layout = Layout()
    for window in windows:
        layout.add_region("tokens", window, 1, 2, 2)  # eight bytes a token
    layout.add_to_slot(16 * recurrent)
    return layout


def hashes(tokens):
    """The nth is that of the first n + 1 tokens."""
    return np.cumsum(np.array(tokens, np.int64) * np.arange(1, len(tokens) + 1) ** 3)


def write(kv_cache, sequence, tokens):
    """What a step does."""
    keys = hashes(tokens)
    slots = kv_cache.state_slots.memory.view(np.int64)
    if kv_cache.layout.slot_floats:
        start = sequence.start_slot
        assert slots[start, 0] == keys[sequence.length - 1] if sequence.length else start == NONE
    for i in range(sequence.length, len(tokens)):
        for pool, table in zip(kv_cache.page_pools, sequence.pages):
            assert table[i // PAGE] != NONE
            pool.memory.view(np.int64)[table[i // PAGE], i % PAGE] = keys[i]
        if i + 1 in sequence.state_slots:
            slots[sequence.state_slots[i + 1], 0] = keys[i]


def check(kv_cache, live):
    assert kv_cache.used_bytes <= kv_cache.budget
    for sequence, tokens in live.items():
        for cache, pool, table in zip(kv_cache.layout.caches, kv_cache.page_pools, sequence.pages):
            first = max(0, len(tokens) - (cache.window or CONTEXT))
            held = pool.memory.view(np.int64)[table].ravel()
            assert NONE not in table[first // PAGE :] and set(table[: first // PAGE]) <= {NONE}
            assert np.array_equal(held[first : len(tokens)], hashes(tokens)[first:])
    everyone = [*live, *kv_cache.tree.values.values()]
    for c, pool in enumerate(kv_cache.page_pools):
        assert pool.holders == Counter(page for sequence in everyone for page in sequence.pages[c] if page != NONE)
    assert kv_cache.state_slots.holders == Counter(
        slot for sequence in everyone for slot in sequence.state_slots.values()
    )


def advance(kv_cache, sequence, tokens, chance):
    """Reserve, write, cache a checkpoint, and keep only some of it."""
    longer = (tokens + chance.choices([1, 2], k=chance.choice([1, 3, PAGE, STEP])))[:CONTEXT]
    if len(longer) == len(tokens):
        return tokens
    checkpoint, kept = sorted(chance.randint(len(tokens) + 1, len(longer)) for _ in range(2))
    if not kv_cache.reserve(sequence, len(longer), [checkpoint, kept]):
        assert not kv_cache.tree.values
        return tokens
    write(kv_cache, sequence, longer)
    if chance.random() < 0.5:
        kv_cache.cache_prefix(sequence, [], longer[:checkpoint])
        again = kv_cache.match([], longer[:checkpoint])
        assert again.length == checkpoint
        kv_cache.release(again)
    kv_cache.commit(sequence, kept)
    return longer[:kept]


@pytest.mark.parametrize("room", [1.5, 40])
@pytest.mark.parametrize(
    ("windows", "recurrent"), [([None], 0), ([70, None], 0), ([1], 0), ([PAGE], 0), ([None], 1), ([70], 1), ([], 1)]
)
def test_random_use_keeps_contents_and_budget_and_leaks_nothing(windows, recurrent, room):
    layout = layout_of(windows, recurrent)
    chance = random.Random(0)
    kv_cache = KVCacheManager(layout, int(room * (bytes_for(layout, CONTEXT, STEP) + 256)))
    live = {}
    seen = [[]]
    for _ in range(1000):
        verb = chance.choice(["match", "fork", "release", "release", "evict", "commit nothing", *["advance"] * 6])
        sequence = chance.choice(list(live)) if live else None
        if verb == "match" or not sequence:
            tokens = chance.choice(seen)
            tokens = tokens[: chance.choice([len(tokens), chance.randint(0, len(tokens))])]
            new = kv_cache.match([], tokens)
            live[new] = tokens[: new.length]
        elif verb == "fork":
            live[kv_cache.fork(sequence, sequence.length)] = live[sequence]
        elif verb == "release":
            if live[sequence]:
                kv_cache.cache_prefix(sequence, [], live[sequence])
            kv_cache.release(sequence)
            del live[sequence]
        elif verb == "commit nothing":
            kv_cache.commit(sequence, sequence.length)
        elif verb == "evict":
            kv_cache._evict()
        else:
            live[sequence] = advance(kv_cache, sequence, live[sequence], chance)
            seen = [*seen[-20:], live[sequence]]
        check(kv_cache, live)
    for sequence in live:
        kv_cache.release(sequence)
    assert_no_leak(kv_cache)


@pytest.mark.parametrize("step", [1, 63, STEP])
def test_the_planned_bytes_hold_one_sequence(step):
    layout = layout_of([70, None], 1)
    kv_cache = KVCacheManager(layout, bytes_for(layout, CONTEXT, step))
    sequence = kv_cache.empty()
    for end in range(step, CONTEXT + 1, step):
        assert kv_cache.reserve(sequence, end)
        kv_cache.commit(sequence, end)
        kv_cache.cache_prefix(sequence, [], [1] * end)


def test_idle_prefixes_take_a_quarter_of_the_budget_and_the_oldest_go_first():
    kv_cache = KVCacheManager(layout_of([None], 0), 16 * PAGE * 8)
    for token in range(10):
        sequence = kv_cache.empty()
        kv_cache.reserve(sequence, PAGE)
        kv_cache.commit(sequence, PAGE)
        kv_cache.cache_prefix(sequence, [], [token] * PAGE)
        kv_cache.release(sequence)
        kv_cache.release(kv_cache.match([], [0] * PAGE))
    assert [token for token in range(10) if kv_cache.match([], [token] * PAGE).length] == [0, 6, 7, 8, 9]
