"""Which replica gets a request."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from puna.state.tree import Key, Node, PrefixTree

_TOKENS_A_JOB = 64  # a replica with one job more must spare the reading of so many tokens
_OVERLOAD = 8  # jobs more than the least busy replica has, beyond which no prefix counts
_REMEMBERED_TOKENS = 1 << 20


class Destination:
    """A replica's jobs in hand, and the prompts that it has lately been sent and so probably holds."""

    def __init__(self) -> None:
        self.jobs = 0
        self._prompts: PrefixTree[int] = PrefixTree()
        self._tokens = 0

    def held(self, key: Key) -> int:
        return max((shared for _, shared in self._near(key)), default=0)

    def remember(self, key: Key) -> None:
        tree = self._prompts
        for node, shared in list(self._near(key)):
            if node.depth == shared:  # an earlier turn of this conversation
                self._tokens -= tree.pop(node)
        tree.values[tree.node_for(key)] = len(key)
        self._tokens += len(key)
        while self._tokens > _REMEMBERED_TOKENS and len(tree.values) > 1:
            self._tokens -= tree.pop(next(iter(tree.values)))

    def _near(self, key: Key) -> Iterator[tuple[Node, int]]:
        """All the prompts that go on past where the key parts from them share as much, so one of those will do."""
        for node, shared in self._prompts.near(key):
            yield node, shared
            if node.depth > shared:
                return


D = TypeVar("D", bound=Destination)


def choose(replicas: Sequence[D], key: Key | None) -> D:
    """`key` is the prompt, unless it is not to be cached."""
    least = min(replica.jobs for replica in replicas)
    able = [replica for replica in replicas if replica.jobs <= least + _OVERLOAD]
    if key is None:
        return min(able, key=lambda replica: replica.jobs)
    chosen = max(able, key=lambda replica: replica.held(key) - _TOKENS_A_JOB * replica.jobs)
    chosen.remember(key)
    return chosen
