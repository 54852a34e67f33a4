"""The paged KV cache and its prefix cache, and the state slots of recurrent layers.

Keys and values lie in pages of 64 tokens, with a pool for each group of layers that keep the same tokens. A sequence
has a page table for each group, and sequences share pages by reference count. A last page that is shared is copied
before two sequences write different tokens into it. Sliding-window layers free the pages that leave their window. All
the recurrent layers of a sequence keep their state in one state slot, which is a page of one more pool.

Each step first reserves pages, then writes into them provisionally, and then commits as much as it wants to keep, which
is how a rejected draft is undone. Pages can be cut at any token. A recurrent state cannot, so `reserve` is told the
lengths at which one will be wanted, and gives each a state slot.

The prefix cache is a radix tree of sequences that nobody is running. `cache_prefix` adds a fork of a sequence to it,
and `match` forks the longest one that a new prompt begins with. The least recently used are evicted to make room.

A sequence may also have a source: keys and values that its tokens reach by cross-attention, as from an encoder.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest

import numpy as np

from puna.graph.layout import PAGE, KVCacheGroup, Layout
from puna.graph.step import NONE
from puna.state.pool import PagePool
from puna.state.prefix_tree import Key, PrefixTree

# Cached prefixes that nobody runs may hold a quarter of the budget, up to 4 GiB.
_PREFIX_SHARE = 4
_PREFIX_MOST = 4 << 30
SHARED_BLOCK = 16  # the granularity of prefix matching, in tokens; it is finer than a page


@dataclass(eq=False)
class Sequence:
    pages: list[list[int]]  # a page table for each group; NONE where a page has left the window
    length: int = 0
    source_length: int = 0
    state_slots: dict[int, int] = field(default_factory=dict)  # by the length whose recurrent state each holds
    start_slot: int = NONE  # the state slot that the reserved step starts from
    # In the prefix cache: the digests of its prefixes that end a message, a prompt or a reply.
    ends: set[bytes] = field(default_factory=set)


def prefix_key(scope: list[int], tokens: list[int] | Key) -> Key:
    """All that a state depends on: its tokens, and in `scope` whatever bears on all of them, such as a source.

    The length comes first, so that no scope is a prefix of another.
    """
    return np.concatenate([np.array([len(scope), *scope], np.int64), np.asarray(tokens, np.int64)])


def content_keys(digest: bytes, first: int = 0, count: int = 4) -> list[int]:
    """What stands in a key for content that is known by its SHA-256: its words in turn, made unlike any token id."""
    words = ~(np.frombuffer(digest, "<u8") >> 1).astype(np.int64)
    return words.take(np.arange(first, first + count), mode="wrap").tolist()


def salt_digest(salt: str) -> bytes:
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""


def scope_of(adapters: bytes, salt: bytes, source: list[int]) -> list[int]:
    """`adapters` is a digest of those in use, or empty. Requests with different salts share nothing."""
    digest = hashlib.sha256(bytes([len(adapters)]) + adapters + salt).digest()
    return content_keys(digest) + source if adapters or salt else source


def shareable(shared: int, is_end: Callable[[int], bool], block: int = SHARED_BLOCK) -> int:
    """How much of a common prefix may be reused: up to the end of a block, or of a message, prompt or reply.

    If each further token counted, `cached_tokens` or the time taken would confirm a guess at a secret token by token.
    """
    return next(length for length in range(shared, -1, -1) if length % block == 0 or is_end(length))


def _digests(key: Key, header: int, lengths: Iterable[int]) -> dict[int, bytes]:
    """Of the prefixes of a key that have so many tokens after its header."""
    digest = hashlib.sha256()
    digests = {}
    done = 0
    for length in sorted(lengths):
        digest.update(key[done : header + length].data)
        digests[length] = digest.digest()
        done = header + length
    return digests


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)


def _first_page(cache: KVCacheGroup, length: int) -> int:
    """The first that a sequence of this length has: the one with the start of its last token's window."""
    return max(0, length - cache.window) // PAGE if cache.window else 0


def pages_for(layout: Layout, tokens: int, step: int) -> list[int]:
    """The most pages of each pool that one sequence needs, when it prefills up to `step` tokens at a time."""
    step += layout.longest_span
    pages = (_pages(min(tokens, cache.window + step + PAGE) if cache.window else tokens) for cache in layout.caches)
    return [*pages, int(layout.slot_floats > 0)]


def page_sizes(layout: Layout) -> list[int]:
    """The bytes in a page of each pool. The last is that of a state slot."""
    return [*(cache.page_bytes for cache in layout.caches), 4 * layout.slot_floats]


def bytes_for(layout: Layout, tokens: int, step: int) -> int:
    return sum(count * size for count, size in zip(pages_for(layout, tokens, step), page_sizes(layout)))


class KVCacheManager:
    """The pools share one budget. Those on a GPU also have `limits`, in pages.

    A prefix is matched only up to a multiple of `block` tokens, or to the end of a cached message, prompt or reply.
    """

    def __init__(
        self,
        layout: Layout,
        budget: int,
        limits: Iterable[int | None] = (),
        block: int = 1,
        make_pool: Callable[[int, int, int | None], PagePool] = PagePool,
    ) -> None:
        self.block = block
        self._ends = Counter[bytes]()  # how many cached sequences have each
        self.layout = layout
        self.budget = self.full_budget = budget
        sizes = zip_longest(page_sizes(layout), limits)
        self.pools = [make_pool(size, budget if size else 0, most) for size, most in sizes]
        *self.page_pools, self.state_slots = self.pools
        self.tree: PrefixTree[Sequence] = PrefixTree()
        self._live: set[Sequence] = set()
        # The length up to which each page is claimed. Only a sequence of just that length may append to it.
        self._filled: list[dict[int, int]] = [{} for _ in layout.caches]

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self.pools)

    @property
    def spare_bytes(self) -> int:
        """The part of the budget that takes no memory just now."""
        return max(0, self.budget - sum(pool.resident_bytes for pool in self.pools))

    def resize(self, share: float) -> bool:
        """Use only this share of the full budget from now on. False if live sequences still hold more."""
        self.budget = round(share * self.full_budget)
        for pool in self.pools:
            pool.resize(share)
        while self.used_bytes > self.budget:
            if not self._evict():
                return False
        return True

    def could_hold(self, pages: Iterable[int]) -> bool:
        """Whether so many pages of each pool are within the budget and the limits."""
        wanted = list(zip(pages, self.pools))
        size = sum(count * pool.page_bytes for count, pool in wanted)
        return size <= self.budget and all(count <= pool.count for count, pool in wanted)

    def _has_room(self, pages: Iterable[int]) -> bool:
        return self.could_hold(more + len(pool.holders) for more, pool in zip(pages, self.pools))

    def empty(self) -> Sequence:
        sequence = Sequence([[] for _ in self.page_pools])
        self._live.add(sequence)
        return sequence

    def match(self, scope: list[int], tokens: list[int] | Key, most: int | None = None) -> Sequence:
        """A new sequence that holds the longest cached prefix of some tokens that may be shared, up to `most`."""
        key = prefix_key(scope, tokens)
        header = 1 + len(scope)
        best = None
        longest = -1 if scope else 0  # a source alone is worth having
        limit = len(tokens) if most is None else most
        for node, shared in self.tree.near(key[: header + self._shareable(key, header)][: header + limit]):
            if shared >= header and (length := self._usable(self.tree.values[node], shared - header)) > longest:
                best = node
                longest = length
            if longest == shared - header and node.depth > shared:
                break  # the remaining nodes also branch off where the key does, so none shares more
        if best is None:
            return self.empty()
        self.tree.values.move_to_end(best)
        return self.fork(self.tree.values[best], longest)

    def _shareable(self, key: Key, header: int) -> int:
        shared = max(0, self.tree.reach(key) - header)
        digests = _digests(key, header, range(shared - shared % self.block + 1, shared + 1))
        return shareable(shared, lambda length: digests[length] in self._ends, self.block)

    def fork(self, sequence: Sequence, length: int) -> Sequence:
        """A new sequence that shares the first `length` tokens of another, committed or reserved."""
        new = self.empty()
        new.length = length
        new.source_length = sequence.source_length
        for cache, pool, table, own in zip(self.layout.caches, self.page_pools, sequence.pages, new.pages):
            kept = table if cache.holds == "source" else table[: _pages(length)]
            first = _first_page(cache, length)
            own += [NONE if page == NONE or i < first else pool.share(page) for i, page in enumerate(kept)]
        if length in sequence.state_slots:
            new.state_slots[length] = self.state_slots.share(sequence.state_slots[length])
        return new

    def reserve(self, sequence: Sequence, end: int, stops: Iterable[int] = ()) -> bool:
        """Make room, if there is any, to extend a sequence to `end` and to fork or commit it at any of `stops`."""
        stops = sorted({*stops, end}) if self.layout.slot_floats else []
        while not self._has_room(self._needed(sequence, end, len(stops))):
            if not self._evict():
                return False
        for c, cache in enumerate(self.layout.caches):
            if cache.holds == "tokens":
                self._extend(c, sequence, end)
        sequence.start_slot = sequence.state_slots.get(sequence.length, NONE)
        if self._owns_slot(sequence):  # its first new state can overwrite its old one
            sequence.state_slots = {stops.pop(0): sequence.start_slot}
        sequence.state_slots |= {stop: self.state_slots.take() for stop in stops}
        return True

    def reserve_source(self, sequence: Sequence, length: int) -> bool:
        """Make room to extend a source, such as an encoder's whole input."""
        caches = [c for c, cache in enumerate(self.layout.caches) if cache.holds != "tokens"]

        def shares_last(c: int) -> bool:
            return sequence.source_length % PAGE > 0 and self.page_pools[c].holders[sequence.pages[c][-1]] > 1

        more = _pages(length) - _pages(sequence.source_length)
        while not self._has_room(more + shares_last(c) if c in caches else 0 for c in range(len(self.page_pools) + 1)):
            if not self._evict():
                return False
        for c in caches:
            if shares_last(c):
                self._copy_last(c, sequence)
            sequence.pages[c] += [self.page_pools[c].take() for _ in range(more)]
        sequence.source_length = length
        return True

    def cut_source(self, sequence: Sequence, length: int) -> None:
        """Keep no more than so much of a source."""
        sequence.source_length = min(length, sequence.source_length)
        for cache, pool, table in zip(self.layout.caches, self.page_pools, sequence.pages):
            while cache.holds == "source" and len(table) > _pages(length):
                pool.drop(table.pop())

    def commit(self, sequence: Sequence, length: int) -> None:
        """Keep what was written up to `length`, and give back all else. No fork may hold a token that is dropped."""
        appended = length > sequence.length  # otherwise the rest of its last page may be another sequence's
        sequence.length = length
        for cache, pool, table, filled in zip(self.layout.caches, self.page_pools, sequence.pages, self._filled):
            # An encoder's self-attention holds its keys for one step only.
            while len(table) > {"tokens": _pages(length), "source": len(table), "step": 0}[cache.holds]:
                pool.drop(table.pop())
            if appended and cache.holds == "tokens":
                filled[table[-1]] = length
            for i in range(_first_page(cache, length) - 1, -1, -1):
                if table[i] == NONE:
                    break
                pool.drop(table[i])
                table[i] = NONE
        for stop in sequence.state_slots.keys() - {length}:
            self.state_slots.drop(sequence.state_slots.pop(stop))

    def release(self, sequence: Sequence) -> None:
        self._live.discard(sequence)
        for pool, pages in zip(self.pools, (*sequence.pages, sequence.state_slots.values())):
            for page in pages:
                if page != NONE:
                    pool.drop(page)
        sequence.pages = []
        sequence.state_slots = {}
        for end in sequence.ends:
            self._ends[end] -= 1
            if not self._ends[end]:
                del self._ends[end]
        sequence.ends = set()

    def cache_prefix(self, sequence: Sequence, scope: list[int], tokens: list[int], ends: Iterable[int] = ()) -> None:
        """Let later sequences match the state after `tokens`, with which this one begins."""
        key = prefix_key(scope, tokens)
        cached = self.fork(sequence, len(tokens))
        self._live.remove(cached)
        cached.ends = set(_digests(key, 1 + len(scope), (end for end in ends if end <= len(tokens))).values())
        for node, _ in list(takewhile(lambda found: found[0].depth == found[1], self.tree.near(key))):  # its prefixes
            earlier = self.tree.values[node]
            if self._usable(cached, earlier.length) == earlier.length:
                cached.ends |= earlier.ends
                self.release(self.tree.pop(node))
        self._ends.update(cached.ends)
        self.tree.values[self.tree.node_for(key)] = cached
        limit = min(self.budget // _PREFIX_SHARE, _PREFIX_MOST)
        if self.used_bytes > limit:
            limit += self._bytes_of([*self._live, cached])
            while self.used_bytes > limit:
                self._evict()

    def _usable(self, sequence: Sequence, limit: int) -> int:
        """The greatest length up to a limit at which a sequence can be forked."""
        length = min(limit, sequence.length)
        if self.layout.slot_floats and length not in sequence.state_slots:
            return 0
        for cache, table in zip(self.layout.caches, sequence.pages):
            if cache.window and length and table[_first_page(cache, length)] == NONE:
                return 0
        return length

    def _evict(self) -> bool:
        oldest = next(iter(self.tree.values), None)
        if oldest:
            self.release(self.tree.pop(oldest))
        return oldest is not None

    def _bytes_of(self, sequences: list[Sequence]) -> int:
        pages = [
            {page for sequence in sequences for page in sequence.pages[c]} - {NONE} for c in range(len(self.page_pools))
        ]
        slots = {slot for sequence in sequences for slot in sequence.state_slots.values()}
        return sum(len(own) * pool.page_bytes for own, pool in zip((*pages, slots), self.pools))

    def _owns_slot(self, sequence: Sequence) -> bool:
        return (
            sequence.length in sequence.state_slots
            and self.state_slots.holders[sequence.state_slots[sequence.length]] == 1
        )

    def _must_copy(self, c: int, sequence: Sequence) -> bool:
        last = sequence.pages[c][-1] if sequence.length % PAGE else NONE
        return last != NONE and self.page_pools[c].holders[last] > 1 and self._filled[c][last] != sequence.length

    def _needed(self, sequence: Sequence, end: int, slots: int) -> list[int]:
        pages = [
            _pages(end) - len(sequence.pages[c]) + self._must_copy(c, sequence) if cache.holds == "tokens" else 0
            for c, cache in enumerate(self.layout.caches)
        ]
        return [*pages, slots - self._owns_slot(sequence)]

    def _copy_last(self, c: int, sequence: Sequence) -> None:
        pool = self.page_pools[c]
        table = sequence.pages[c]
        shared = table[-1]
        table[-1] = pool.take()
        pool.copy(table[-1], shared)
        pool.drop(shared)

    def _extend(self, c: int, sequence: Sequence, end: int) -> None:
        pool = self.page_pools[c]
        table = sequence.pages[c]
        if self._must_copy(c, sequence):
            self._copy_last(c, sequence)
        table += [pool.take() for _ in range(_pages(end) - len(table))]
        for page in table[sequence.length // PAGE :]:
            self._filled[c][page] = end
