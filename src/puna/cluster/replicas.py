"""Several replicas as one engine. One that dies is replaced, and its requests go on elsewhere."""

import atexit
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError

from puna.cluster import routing
from puna.cluster.failover import Resumable
from puna.cluster.nodes import Nodes, Placement, cause, on
from puna.cluster.replica import Replica
from puna.cluster.stage_split import Preparing
from puna.engine.engine import refuse_closed
from puna.engine.jobs import RequestHandle
from puna.engine.messages import Encode, Event, Generate, Request
from puna.errors import PunaError, RequestError, ResourceError, UnsupportedError

log = logging.getLogger("puna")

_MOST_LOSSES = 3  # in a row with no result, after which the request itself is suspected
_STARTS = 3  # that may fail before requests stop waiting, since Ray takes a while to notice that a node has gone
_SECONDS_BETWEEN_STARTS = 2


@dataclass(eq=False)
class _Order:
    handle: RequestHandle
    work: Resumable
    losses: int = 0

    @property
    def jobs(self) -> int:
        request = self.work.request
        if isinstance(request, Encode):
            return len(request.texts)
        return request.options.n if isinstance(request, Generate) else 1


class _Link(routing.Destination):
    """One replica's life, as the front sees it."""

    def __init__(self, seats: list[Placement]) -> None:
        super().__init__()
        self.seats = seats
        self.actor: Any = ray.remote(Replica).options(max_concurrency=2, **on(seats[0].node.id)).remote()
        self.orders: dict[int, _Order] = {}
        self.unconfirmed: list[Any] = []  # submissions


class Replicas:
    """`groups` has the seats of each replica. Events are emitted from a thread for each."""

    def __init__(self, preparing: Preparing, nodes: Nodes, groups: list[list[Placement]], diffusion: bool) -> None:
        self._preparing = preparing
        self._nodes = nodes
        self._diffusion = diffusion
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._numbers = count()
        self._links = [_Link(seats) for seats in groups]
        self._ready: list[_Link] = []
        self._waiting: list[_Order] = []  # while none is ready
        self._threads: list[threading.Thread] = []
        atexit.register(self.close)  # before Ray shuts down
        try:
            for loading in [self._load(link) for link in self._links]:
                _finish(loading)
        except BaseException:
            self.close()
            raise
        self._ready = list(self._links)
        for index in range(len(groups)):
            self._threads.append(threading.Thread(target=self._tend, args=(index,), name="puna replica", daemon=True))
            self._threads[-1].start()

    def fingerprint(self) -> NoReturn:
        raise UnsupportedError("a state cannot be saved or loaded on a cluster; load the model on one machine for that")

    def submit(self, request: Request, emit: Callable[[Event], None]) -> RequestHandle:
        order = _Order(RequestHandle(emit), Resumable(request, self._diffusion))
        with self._lock:
            if self._closed.is_set():
                refuse_closed()
            self._send(order)
        return order.handle

    def close(self) -> None:
        """Requests that have not finished end with an error."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            for link in self._links:
                self._waiting += self._drop(link)
            self._fail_waiting(RequestError("the model was closed before this request finished"))
        atexit.unregister(self.close)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join()

    def _send(self, order: _Order) -> None:
        if not self._ready:
            self._waiting.append(order)
            return
        request = order.work.rest()
        number = next(self._numbers)
        link = routing.choose(self._ready, routing.key_of(request))
        link.unconfirmed.append(link.actor.submit.remote(number, request))
        link.orders[number] = order
        link.jobs += order.jobs

    def _tend(self, index: int) -> None:
        while not self._closed.is_set():
            link = self._links[index]
            try:
                self._listen(link)
            except RayError as error:
                self._lose(link, error)
                self._replace(index)

    def _listen(self, link: _Link) -> None:
        events: list[tuple[int, Event]] = []
        while not self._closed.is_set():
            with self._lock:
                unwanted = [number for number, event in events if number not in link.orders and event is not None]
                for number in [number for number, order in link.orders.items() if order.handle.cancelled]:
                    link.jobs -= link.orders.pop(number).jobs
                    unwanted.append(number)
                submissions = link.unconfirmed
                link.unconfirmed = []
            events, *_ = ray.get([link.actor.take.remote(unwanted), *submissions])
            with self._lock:
                for number, event in events:
                    self._deliver(link, number, event)

    def _deliver(self, link: _Link, number: int, event: Event) -> None:
        if order := link.orders.get(number):
            if event is None or isinstance(event, Exception):
                link.jobs -= link.orders.pop(number).jobs
            for fresh in order.work.fresh(event):
                order.losses = 0
                order.handle.emit(fresh)

    def _drop(self, link: _Link) -> list[_Order]:
        """Its stages end with it. Returns the requests that it had."""
        ray.kill(link.actor)
        self._ready = [other for other in self._ready if other is not link]
        orders = list(link.orders.values())
        link.orders = {}
        return orders

    def _lose(self, link: _Link, error: RayError) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            orders = self._drop(link)
            log.warning("a worker was lost (%s); it is replaced, and %d requests resume", cause(error), len(orders))
            for order in orders:
                order.losses += 1
                if order.losses < _MOST_LOSSES:
                    self._send(order)
                else:
                    order.handle.emit(ResourceError(f"{_MOST_LOSSES} workers in turn were lost with this request"))

    def _replace(self, index: int) -> None:
        """Goes on trying, since a node may yet join."""
        seats = self._links[index].seats
        for attempt in count(1):
            if self._closed.wait(0 if attempt == 1 else _SECONDS_BETWEEN_STARTS):
                return
            try:
                seats = self._nodes.renewed(seats)
                self._restart(index, seats)
                return
            except PunaError as error:
                if attempt == _STARTS:
                    log.warning("a lost worker cannot be replaced yet: %s", error)
                with self._lock:
                    if attempt >= _STARTS:
                        self._fail_waiting(ResourceError(f"the model has no worker left: {error}"))

    def _restart(self, index: int, seats: list[Placement]) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            link = self._links[index] = _Link(seats)
        try:
            _finish(self._load(link))
        except PunaError:
            ray.kill(link.actor)
            raise
        with self._lock:
            self._ready.append(link)
            waiting = self._waiting
            self._waiting = []
            for order in waiting:
                self._send(order)

    def _load(self, link: _Link) -> Any:
        return link.actor.load.remote(self._preparing, link.seats)

    def _fail_waiting(self, error: PunaError) -> None:
        waiting = self._waiting
        self._waiting = []
        for order in waiting:
            order.handle.emit(error)


def _finish(loading: Any) -> None:
    try:
        ray.get(loading)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, PunaError):
            raise error.cause from None
        raise ResourceError(f"a worker failed to start ({cause(error)}); see Ray's logs on its node") from error
