"""Admission control: a limit on concurrent requests, and the eviction of clients that send or read slowly.

A slow client keeps its place and its memory only until another needs them, so no number of them can lock others out.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from puna.server.errors import BusyError, SlowError
from puna.server.memory import Lease, MemoryBudget

SILENCE = 30  # the seconds for which an upload may send nothing, or fall behind the least rate
LEAST_RATE = 8 << 10  # bytes a second

_FAIR_RATE = 1 << 20  # a client that keeps up with this is never evicted
_LAG_FOR_PLACE = 0.1  # the seconds that it must be behind that rate to lose its place
_LAG_FOR_MEMORY = 1


class AdmissionControl:
    def __init__(self, size: int) -> None:
        self.size = size
        self.admitted: set[ClientState] = set()
        self.awaited: set[ClientState] = set()  # those that the server is waiting for

    def admit(self, client: "ClientState") -> None:
        if client in self.admitted:
            return
        if len(self.admitted) >= self.size:
            uploading = (each for each in self.awaited if each.uploading and each in self.admitted)
            if not _drop_slowest(uploading, _LAG_FOR_PLACE):
                raise BusyError(f"the server is busy with {self.size} requests; try again shortly")
        self.admitted.add(client)

    def free_memory(self) -> None:
        _drop_slowest((each for each in self.awaited if each.lease.size), _LAG_FOR_MEMORY)


def _drop_slowest(clients: Iterable["ClientState"], least_lag: float) -> bool:
    slowest = max(clients, key=lambda client: client.lag, default=None)
    if slowest is None or slowest.lag < least_lag:
        return False
    slowest.drop()
    return True


class ClientState:
    """One request's place, its lease on memory, and the pace at which its client sends or reads."""

    def __init__(self, admission: AdmissionControl, budget: MemoryBudget) -> None:
        self._admission = admission
        self.lease = Lease(budget, admission.free_memory)
        self.uploading = True
        self._timeout: asyncio.Timeout | None = None
        self._dropped = False
        self.restart()

    def restart(self) -> None:
        """Measure its pace from now on."""
        # The moments up to which it has kept each rate. Speed earns no credit for later silence.
        self._fair_until = time.monotonic()
        self._least_until = self._fair_until

    def moved(self, size: int) -> None:
        now = time.monotonic()
        self._fair_until = min(now, self._fair_until + size / _FAIR_RATE)
        self._least_until = min(now, self._least_until + size / LEAST_RATE)

    @property
    def lag(self) -> float:
        return time.monotonic() - self._fair_until

    def admit(self) -> None:
        self._admission.admit(self)

    def leave(self) -> None:
        """Give up its place."""
        self._admission.admitted.discard(self)

    def drop(self) -> None:
        assert self._timeout
        self._dropped = True
        self._admission.awaited.remove(self)
        self.leave()
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    @asynccontextmanager
    async def awaited(self) -> AsyncIterator[None]:
        """A wait for the client to send or read, which ends with an error if it is too slow."""
        seconds = self._least_until + SILENCE - time.monotonic() if self.uploading else None
        try:
            async with asyncio.timeout(seconds) as self._timeout:
                self._admission.awaited.add(self)
                yield
        except TimeoutError as error:
            if not self._dropped:
                raise SlowError(f"the request's body stalled for {SILENCE} seconds; send it again") from error
        finally:
            self._admission.awaited.discard(self)
        if self._dropped:
            self._dropped = False  # so that it can still be sent this error
            raise BusyError("the server is busy, and this slow request had to make way; try again shortly")
