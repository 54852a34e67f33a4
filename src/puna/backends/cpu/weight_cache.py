"""For a model that is larger than memory: a cache of repacked panels, in front of the weights' file.

The system's page cache alone does badly here. Every step reads the dense weights in the same order, so it evicts each
just before it is needed. This cache keeps a fixed part instead: dense weights first, and then the most used experts of
each layer. Between steps Python chooses what to keep, and a kernel fills a place when it next needs that panel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.packing import FileWeight
from puna.gguf.mapping import Bytes
from puna.kernels.ir import I64, U8
from puna.kernels.language import atomic_load, compare_and_swap, select, when
from puna.kernels.values import Pointer, Value, constant
from puna.system import Sparse

# A place's tag is the number of the panel in it, or one of these.
_EMPTY = -1
_FILLING = -2

_STEPS_A_CHOICE = 8  # between two choices of the experts to keep
_ADVANTAGE = 1.25  # of an expert that is kept, since replacing it takes a read of the file
_REMEMBERED_USES = 256  # for each expert on average, past which all counts are halved

_Load = Callable[[Bytes, int], int]  # repacks up to so many of a weight's first panels, and says how many


class CachedPanels(NamedTuple):
    """One weight's part of the cache, as a kernel's argument."""

    source: FileWeight
    panels: Any  # addresses for all, of which only the first `capacity` have memory
    capacity: Any
    tags: Any
    ranks: Any  # a permutation of the experts, which says in which order their panels lie
    uses: Any  # how many tokens have chosen each expert

    def fetch(self, number: Value, per_expert: Value, tokens: Value, scratch: Pointer, height: int) -> Pointer:
        """A panel in the cache or, if it has no place or another thread is filling that, in the thread's scratch."""
        expert = number // per_expert
        place = self.ranks[expert] * per_expert + number % per_expert
        tag = self.tags + place
        with when(number % per_expert == 0):
            self.uses[expert] += tokens
        before = atomic_load(tag)
        missing = (place < self.capacity[0]) & (before != number) & (before != _FILLING)
        with when(missing), when(compare_and_swap(tag, before, constant(I64, _FILLING)) == before):
            self.source.pack_into(self.panels[place], number, height)
            compare_and_swap(tag, atomic_load(tag), number)
        cached = atomic_load(tag) == number
        with when(~cached):
            self.source.pack_into(scratch, number, height)
        return Pointer.at(select(cached, self.panels[place].address.to(I64), scratch.address.to(I64)), U8)


class _Entry:
    """One weight's part of the cache."""

    def __init__(self, source: FileWeight, experts: int, per_expert: int, panel_bytes: int) -> None:
        count = experts * per_expert
        self.size = count * panel_bytes
        self.has_experts = experts > 1
        self._per_expert = per_expert
        self._panel_bytes = panel_bytes
        self._memory = Sparse(self.size, huge_pages=False)  # one at the end of each weight would add up
        self.cached = CachedPanels(
            source,
            panels=self._memory.bytes.reshape(count, panel_bytes),
            capacity=np.zeros(1, np.int64),
            tags=np.full(count, _EMPTY, np.int64),
            ranks=np.arange(experts, dtype=np.int64),
            uses=np.zeros(experts, np.int64),
        )

    def resize(self, size: int) -> int:
        """Keep as many panels as fit in `size` bytes, and return what they take."""
        capacity = min(size, self.size) // self._panel_bytes
        kept = capacity * self._panel_bytes
        before = int(self.cached.capacity[0]) * self._panel_bytes
        if kept < before:
            self.cached.tags[capacity:] = _EMPTY
            self._memory.give_back(kept, self.size)
        elif kept > before:
            self._memory.claim(before, kept)
        self.cached.capacity[0] = capacity
        return kept

    def keep_most_used(self) -> None:
        """Experts that enter take the ranks of those that leave. The others stay where they are."""
        ranks = self.cached.ranks
        uses = self.cached.uses
        count = int(self.cached.capacity[0]) // self._per_expert
        kept = ranks < count
        wanted = np.zeros_like(kept)
        wanted[np.lexsort((ranks, -uses * np.where(kept, _ADVANTAGE, 1)))[:count]] = True
        entering = wanted & ~kept
        leaving = kept & ~wanted
        ranks[entering], ranks[leaving] = ranks[leaving], ranks[entering]
        if uses.mean() > _REMEMBERED_USES:
            uses //= 2


class WeightCache:
    """It holds nothing until it is given a size."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._shared_out = (0, 0)  # the size, and the number of entries that it was divided among
        self._unloaded: list[tuple[CachedPanels, _Load]] = []
        self._steps = 0

    def add(self, source: FileWeight, experts: int, per_expert: int, panel_bytes: int, load: _Load) -> CachedPanels:
        entry = _Entry(source, experts, per_expert, panel_bytes)
        self._entries.append(entry)
        self._unloaded.append((entry.cached, load))
        return entry.cached

    def preload(self) -> None:
        """Fill it before the first step, in long reads, so that the first prompt need not wait for the disk."""
        for cached, load in self._unloaded:
            count = load(cached.panels, int(cached.capacity[0]))
            cached.tags[:count] = np.arange(count)
        self._unloaded = []

    def update(self, size: int) -> None:
        """Hold up to so many bytes from now on. Call it before each step, while no kernel runs."""
        entries = list(self._entries)  # a compiler's thread may add some
        if self._shared_out != (size, len(entries)):
            _share_out(entries, size)
            self._shared_out = (size, len(entries))
        self._steps += 1
        if self._steps % _STEPS_A_CHOICE == 3:  # the first choice comes soon after the first prompt
            for entry in entries:
                if entry.has_experts:
                    entry.keep_most_used()


def _share_out(entries: list[_Entry], size: int) -> None:
    """Dense weights are kept whole while they fit, and every layer's experts get the same share of the rest."""
    for entry in entries:
        if not entry.has_experts:
            size -= entry.resize(size)
    with_experts = [entry for entry in entries if entry.has_experts]
    total = sum(entry.size for entry in with_experts)
    for entry in with_experts:
        entry.resize(size * entry.size // total)
