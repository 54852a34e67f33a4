"""The one budget that the server's processes share: models, their KV caches, and what requests bring.

Each model has a fixed part. The KV caches get most of the rest, and give some back when requests need more than their
reserve. A model's context is planned as if it were alone, so sharing changes only how long a request waits.
"""

import asyncio
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from puna.server import heap
from puna.server.errors import BusyError, TooLargeError

OWN_BYTES = 160 << 20  # the server's process, the prewarmed one, and the libraries that all processes share
PATIENCE = 10  # the seconds for which a request waits for memory

_REQUEST_SHARE = 10  # one part in this many is kept for requests, which is what a model's plan leaves
_HEADROOM = 16 << 20  # that is kept free beyond what requests hold, so that the next one need not wait
_BUSY_WEIGHT = 4  # a busy model gets this many times an idle one's part of the spare memory
_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class ModelAccount:
    """One model's memory, in bytes. `resize` starts to change its KV cache's limit, and `resized` confirms that."""

    fixed: int  # its weights and all else but its KV cache
    resize: Callable[[int], None]
    most: int = 0  # that its cache can hold
    limit: int = 0  # that its cache may hold now; while it is being resized, the greater of the old and the new
    target: int = 0
    resizing: bool = False
    used: int = 0
    needs: list[int] = field(default_factory=list)  # of each sequence that runs or is next
    requests: int = 0
    busy_since: float = math.inf  # when its oldest request came

    @property
    def least(self) -> int:
        """With this much, its sequences can run one after another."""
        return max(self.needs, default=0)

    @property
    def wanted(self) -> int:
        return min(self.most, sum(self.needs))

    @property
    def fair(self) -> int:
        """With this much, each of its requests can run a sequence."""
        return min(self.most, sum(heapq.nlargest(self.requests, self.needs)))

    @property
    def live(self) -> int:
        """What it cannot give up without preempting a sequence."""
        return max(self.least, min(self.used, self.wanted))


def cache_limits(room: int, accounts: list[ModelAccount]) -> dict[ModelAccount, int]:
    """First one sequence for each model, oldest request first, then what runs already, and then shares of the rest."""
    limits = dict.fromkeys(accounts, 0)
    in_turn = sorted(accounts, key=lambda account: account.busy_since)
    for account in in_turn:
        if account.least <= room or len(accounts) == 1:  # a model that is alone was planned to fit
            limits[account] = account.least
            room -= account.least
    for account in in_turn:
        more = max(0, min(room, account.live - limits[account]))
        limits[account] += more
        room -= more
    weights = {account: _BUSY_WEIGHT if account.needs else 1 for account in accounts}
    for account in sorted(accounts, key=lambda account: (account.most - limits[account]) / weights[account]):
        weight = weights.pop(account)
        more = max(0, min(account.most - limits[account], room * weight // (weight + sum(weights.values()))))
        limits[account] += more
        room -= more
    return limits


class MemoryBudget:
    """`on_shortage` is called, again and again, while a request waits for memory."""

    def __init__(self, total: int, on_shortage: Callable[[], None] = lambda: None) -> None:
        self.total = total
        self.accounts: list[ModelAccount] = []
        self.leased = 0
        self.unplanned = 0  # what the processes were measured to hold beyond all that is accounted for
        self._on_shortage = on_shortage
        self._waiting: dict[asyncio.Future[None], int] = {}
        self._changed = asyncio.Event()

    @property
    def for_one_model(self) -> int:
        return max(1, self.total - OWN_BYTES)

    @property
    def planned(self) -> int:
        """All that is accounted for, besides the caches."""
        return OWN_BYTES + sum(account.fixed for account in self.accounts) + self.leased

    @property
    def largest_lease(self) -> int:
        """What a request could have beside one model. Before any is loaded, half is kept for the first."""
        return self.for_one_model - min((account.fixed for account in self.accounts), default=self.for_one_model // 2)

    @property
    def cache_room(self) -> int:
        """What the caches may have together. No running sequence is preempted for a request that waits for memory."""
        room = self.total - self.planned - self.unplanned
        reserve = self.for_one_model // _REQUEST_SHARE - self.leased - self.unplanned
        wanted = max(reserve, _HEADROOM + sum(self._waiting.values()))
        return room - max(0, min(wanted, room - sum(account.live for account in self.accounts)))

    @property
    def short(self) -> bool:
        """Whether more memory would let more requests run. One request's many choices can take turns instead."""
        wanted = sum(account.fair for account in self.accounts) + min(self._waiting.values(), default=0)
        return wanted > max(0, self.total - self.planned - self.unplanned)

    def has_room(self, size: int) -> bool:
        """Whether another model could have so much, with no sequence preempted."""
        return size + _HEADROOM + sum(t.live for t in self.accounts) <= self.total - self.planned - self.unplanned

    def rebalance(self) -> None:
        """A cache grows only into memory that the others have already given up."""
        self._grant()
        for account, target in cache_limits(self.cache_room, self.accounts).items():
            account.target = target
            size = target if len(self.accounts) == 1 else min(target, account.limit + max(0, self._free))
            if size != account.limit and not account.resizing:
                account.resizing = True
                account.limit = max(account.limit, size)
                account.resize(size)
        self._changed.set()

    def resized(self, account: ModelAccount, size: int) -> None:
        account.resizing = False
        account.limit = size
        self.rebalance()

    def leave(self, account: ModelAccount) -> None:
        self.accounts.remove(account)
        self.unplanned = 0  # until it is measured again
        self.rebalance()

    async def settle(self) -> None:
        """Wait until every cache is within its new limit."""
        self.rebalance()
        while any(account.limit > account.target for account in self.accounts):
            self._changed.clear()
            await self._changed.wait()

    async def take(self, size: int, while_waiting: Callable[[], None]) -> None:
        if size <= self._free:
            self.leased += size
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = size
        try:
            await self._wait(granted, while_waiting)
        except BaseException:
            if not self._waiting.pop(granted, None):  # it was granted in the same moment
                self.give_back(size)
            raise

    def give_back(self, size: int) -> None:
        self.leased -= size
        self._grant()

    async def _wait(self, granted: asyncio.Future[None], while_waiting: Callable[[], None]) -> None:
        for _ in range(round(PATIENCE / _RETRY_SECONDS)):
            self.rebalance()
            self._on_shortage()
            await asyncio.wait([granted], timeout=_RETRY_SECONDS)
            if granted.done():
                return
            while_waiting()
        raise BusyError("the server's memory is taken by other requests; try again shortly, or raise its --memory")

    @property
    def _free(self) -> int:
        free = self.total - self.planned - self.unplanned - sum(account.limit for account in self.accounts)
        return min(free, self.largest_lease - self.leased)

    def _grant(self) -> None:
        """The smallest go first, so that large requests cannot keep ordinary ones out."""
        for granted, size in sorted(self._waiting.items(), key=lambda item: item[1]):
            if size <= self._free:
                self.leased += self._waiting.pop(granted)
                granted.set_result(None)


class Lease:
    """The memory of one request, in named parts. `while_waiting` may free some."""

    def __init__(self, budget: MemoryBudget, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._budget = budget
        self._while_waiting = while_waiting
        self._parts: dict[str, int] = {}

    @property
    def size(self) -> int:
        return sum(self._parts.values())

    async def hold(self, part: str, size: int) -> None:
        """Make a part so large. That fails at once if it could never fit, and otherwise waits a while."""
        more = size - self._parts.get(part, 0)
        if more > 0:
            if self.size + more > (most := self._budget.largest_lease):
                raise TooLargeError(
                    f"the request needs {(self.size + more) >> 20} MiB of memory, but the server has {most >> 20} MiB "
                    "for requests; send or ask for less at once, scale images down, or raise its --memory"
                )
            await self._budget.take(more, self._while_waiting)
        elif more:
            self._budget.give_back(-more)
        self._parts[part] = size

    def release(self, keep: int = 0) -> None:
        """Give back all parts, except so many bytes of them."""
        if (size := self.size) > keep:
            self._parts = {"kept": keep}
            self._budget.give_back(size - keep)
            if size > heap.WORTH_TRIMMING:
                heap.trim_soon()
