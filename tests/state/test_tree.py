"""The prefix tree against a plain dict."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.state.prefix_tree import PrefixTree

KEYS = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(KEYS, KEYS), max_size=40))
def test_near_finds_every_prefix_and_every_closest_key(turns):
    tree = PrefixTree()
    nodes = {}
    for key, probe in turns:
        if key in nodes:
            assert tree.pop(nodes.pop(key)) == key
        else:
            nodes[key] = tree.node_for(np.array(key))
            tree.values[nodes[key]] = key
        shared = {key: max(n for n in range(len(key) + 1) if key[:n] == probe[:n]) for key in nodes}
        expected = {key: n for key, n in shared.items() if n and n in (len(key), max(shared.values()))}
        assert {tree.values[node]: n for node, n in tree.near(np.array(probe))} == expected
    for node in nodes.values():
        tree.pop(node)
    assert not tree._root.children
