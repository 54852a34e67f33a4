"""A radix tree from token sequences to values, which knows which value was used longest ago."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Key = NDArray[np.int64]
T = TypeVar("T")


def shared_length(a: Key, b: Key) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)


@dataclass(eq=False)
class Node:
    edge: Key
    parent: "Node | None"
    depth: int  # tokens from the root to the end of the edge
    children: dict[int, "Node"] = field(default_factory=dict)


class PrefixTree(Generic[T]):
    def __init__(self) -> None:
        self._root = Node(np.zeros(0, np.int64), None, 0)
        self.values: OrderedDict[Node, T] = OrderedDict()  # the least recently used comes first

    def near(self, key: Key) -> Iterator[tuple[Node, int]]:
        """The nodes with values on a key's path and below its end, each with how many tokens it shares with the key."""
        node = self._root
        shared = 0
        while shared == node.depth and shared < len(key) and key[shared] in node.children:
            if node in self.values:
                yield node, shared
            node = node.children[key[shared]]
            shared += shared_length(node.edge, key[shared:])
        below = [node] if shared else []
        for node in below:
            if node in self.values:
                yield node, shared
            below += node.children.values()

    def reach(self, key: Key) -> int:
        """The most tokens that a key shares with any that has a value."""
        shared = 0
        for node, shared in self.near(key):
            if node.depth > shared:  # all that go on past where the key parts from them share as much
                break
        return shared

    def node_for(self, key: Key) -> Node:
        """Makes it if need be. The caller must give it a value."""
        node = self._root
        while node.depth < len(key):
            rest = key[node.depth :]
            child = node.children.setdefault(int(rest[0]), Node(rest.copy(), node, len(key)))
            shared = shared_length(child.edge, rest)
            if shared < len(child.edge):
                fork = node.children[int(rest[0])] = Node(child.edge[:shared].copy(), node, node.depth + shared)
                child.edge = child.edge[shared:].copy()
                child.parent = fork
                fork.children[int(child.edge[0])] = child
                child = fork
            node = child
        return node

    def pop(self, node: Node) -> T:
        value = self.values.pop(node)
        while (parent := node.parent) and node not in self.values and len(node.children) < 2:
            del parent.children[int(node.edge[0])]
            for child in node.children.values():
                child.edge = np.concatenate([node.edge, child.edge])
                child.parent = parent
                parent.children[int(child.edge[0])] = child
            node = parent
        return value
