"""Which replica gets a request."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TypeVar

from puna.engine.messages import Generate, Request
from puna.state.kv_cache import SHARED_BLOCK, prefix_key, salt_digest, scope_of
from puna.state.prefix_tree import Key, PrefixTree

_TOKENS_A_JOB = 64  # a replica with one job more must save the prefill of so many tokens
_OVERLOAD = 8  # jobs more than the least busy replica has, beyond which no prefix counts
_REMEMBERED_TOKENS = 1 << 20


class Destination:
    """A replica's jobs in hand, and the prompts that it has lately been sent and so probably holds."""

    def __init__(self) -> None:
        self.jobs = 0
        self._prompts: PrefixTree[int] = PrefixTree()
        self._tokens = 0

    def held(self, key: Key) -> int:
        """In whole blocks, or where a guess at a secret is sent would show whether its next token is right."""
        header = 1 + int(key[0])
        shared = self._prompts.reach(key)
        return shared - (shared - header) % SHARED_BLOCK if shared >= header else 0

    def remember(self, key: Key) -> None:
        tree = self._prompts
        for node, _ in list(takewhile(lambda found: found[0].depth == found[1], tree.near(key))):
            self._tokens -= tree.pop(node)  # an earlier turn of this conversation
        tree.values[tree.node_for(key)] = len(key)
        self._tokens += len(key)
        while self._tokens > _REMEMBERED_TOKENS and len(tree.values) > 1:
            self._tokens -= tree.pop(next(iter(tree.values)))


def key_of(request: Request) -> Key | None:
    """None for a request that is not to be cached."""
    if not (isinstance(request, Generate) and request.options.cache):
        return None
    scope = scope_of(request.adapter_scales.digest, salt_digest(request.cache_salt), request.prompt.source)
    return prefix_key(scope, request.prompt.tokens)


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
