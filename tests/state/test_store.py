"""The store against a model in which each token's key, and each recurrent state, is a hash of all tokens so far."""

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


def write(store, sequence, tokens):
    """What a step does."""
    keys = hashes(tokens)
    slots = store.slots.memory.view(np.int64)
    if store.layout.slot_floats:
        start = sequence.start_slot
        assert slots[start, 0] == keys[sequence.length - 1] if sequence.length else start == NONE
    for i in range(sequence.length, len(tokens)):
        for pool, table in zip(store.pools, sequence.pages):
            assert table[i // PAGE] != NONE
            pool.memory.view(np.int64)[table[i // PAGE], i % PAGE] = keys[i]
        if i + 1 in sequence.slots:
            slots[sequence.slots[i + 1], 0] = keys[i]


def check(store, live):
    assert store.used_bytes <= store.budget
    for sequence, tokens in live.items():
        for cache, pool, table in zip(store.layout.caches, store.pools, sequence.pages):
            first = max(0, len(tokens) - (cache.window or CONTEXT))
            held = pool.memory.view(np.int64)[table].ravel()
            assert NONE not in table[first // PAGE :] and set(table[: first // PAGE]) <= {NONE}
            assert np.array_equal(held[first : len(tokens)], hashes(tokens)[first:])
    everyone = [*live, *store.tree.values.values()]
    for c, pool in enumerate(store.pools):
        assert pool.holders == Counter(page for sequence in everyone for page in sequence.pages[c] if page != NONE)
    assert store.slots.holders == Counter(slot for sequence in everyone for slot in sequence.slots.values())


def advance(store, sequence, tokens, chance):
    """Reserve, write, remember a mark, and keep only some of it."""
    longer = (tokens + chance.choices([1, 2], k=chance.choice([1, 3, PAGE, STEP])))[:CONTEXT]
    if len(longer) == len(tokens):
        return tokens
    mark, kept = sorted(chance.randint(len(tokens) + 1, len(longer)) for _ in range(2))
    if not store.reserve(sequence, len(longer), [mark, kept]):
        assert not store.tree.values
        return tokens
    write(store, sequence, longer)
    if chance.random() < 0.5:
        store.remember(sequence, [], longer[:mark])
        again = store.match([], longer[:mark])
        assert again.length == mark
        store.release(again)
    store.commit(sequence, kept)
    return longer[:kept]


@pytest.mark.parametrize("room", [1.5, 40])
@pytest.mark.parametrize(
    ("windows", "recurrent"), [([None], 0), ([70, None], 0), ([1], 0), ([PAGE], 0), ([None], 1), ([70], 1), ([], 1)]
)
def test_random_use_keeps_contents_and_budget_and_leaks_nothing(windows, recurrent, room):
    layout = layout_of(windows, recurrent)
    chance = random.Random(0)
    store = KVCacheManager(layout, int(room * (bytes_for(layout, CONTEXT, STEP) + 256)))
    live = {}
    seen = [[]]
    for _ in range(1000):
        verb = chance.choice(["match", "fork", "release", "release", "evict", *["advance"] * 6])
        sequence = chance.choice(list(live)) if live else None
        if verb == "match" or not sequence:
            tokens = chance.choice(seen)
            tokens = tokens[: chance.choice([len(tokens), chance.randint(0, len(tokens))])]
            new = store.match([], tokens)
            live[new] = tokens[: new.length]
        elif verb == "fork":
            live[store.fork(sequence, sequence.length)] = live[sequence]
        elif verb == "release":
            if live[sequence]:
                store.remember(sequence, [], live[sequence])
            store.release(sequence)
            del live[sequence]
        elif verb == "evict":
            store._evict()
        else:
            live[sequence] = advance(store, sequence, live[sequence], chance)
            seen = [*seen[-20:], live[sequence]]
        check(store, live)
    for sequence in live:
        store.release(sequence)
    assert_no_leak(store)


@pytest.mark.parametrize("step", [1, 63, STEP])
def test_the_planned_bytes_hold_one_sequence(step):
    layout = layout_of([70, None], 1)
    store = KVCacheManager(layout, bytes_for(layout, CONTEXT, step))
    sequence = store.empty()
    for end in range(step, CONTEXT + 1, step):
        assert store.reserve(sequence, end)
        store.commit(sequence, end)
        store.remember(sequence, [], [1] * end)


def test_idle_prefixes_take_a_quarter_of_the_budget_and_the_oldest_go_first():
    store = KVCacheManager(layout_of([None], 0), 16 * PAGE * 8)
    for token in range(10):
        sequence = store.empty()
        store.reserve(sequence, PAGE)
        store.commit(sequence, PAGE)
        store.remember(sequence, [], [token] * PAGE)
        store.release(sequence)
        store.release(store.match([], [0] * PAGE))
    assert [token for token in range(10) if store.match([], [token] * PAGE).length] == [0, 6, 7, 8, 9]
