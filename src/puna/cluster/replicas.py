"""Several replicas as one engine. One that dies is replaced, and its requests go on elsewhere."""

import atexit
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
from puna.rpc.protocol import End, Output, WorkerMessage
from puna.rpc.ray_actor import ACTOR_THREADS, ActorConnection

log = logging.getLogger("puna")

_MOST_LOSSES = 3  # in a row with no result, after which the request itself is suspected
_STARTS = 3  # that may fail before requests stop waiting, since Ray takes a while to notice that a node has gone
_SECONDS_BETWEEN_STARTS = 2


class _ReplicaLostError(Exception):
    """Ends the calls of a replica that has died. Their requests go on elsewhere."""


@dataclass(eq=False)
class _RoutedRequest:
    handle: RequestHandle
    resumable: Resumable
    losses: int = 0  # of replicas, since its last result

    @property
    def jobs(self) -> int:
        request = self.resumable.request
        if isinstance(request, Encode):
            return len(request.texts)
        return request.options.n if isinstance(request, Generate) else 1


class _RemoteReplica(routing.Destination):
    """One replica's actor, as the driver sees it."""

    def __init__(self, placements: list[Placement]) -> None:
        super().__init__()
        self.placements = placements
        options = on(placements[0].node.id) | {"max_concurrency": ACTOR_THREADS}
        self.connection = ActorConnection(ray.remote(Replica).options(**options).remote())
        self.requests: dict[int, _RoutedRequest] = {}  # by the id of their call

    def forget(self, call_id: int) -> None:
        self.jobs -= self.requests.pop(call_id).jobs


class Replicas:
    """`groups` has the placements of each replica's workers. Each replica's events come from a thread of its own."""

    def __init__(self, preparing: Preparing, nodes: Nodes, groups: list[list[Placement]], diffusion: bool) -> None:
        self._preparing = preparing
        self._nodes = nodes
        self._diffusion = diffusion
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._replicas = [_RemoteReplica(placements) for placements in groups]
        self._ready: list[_RemoteReplica] = []
        self._waiting: list[_RoutedRequest] = []  # while none is ready
        self._threads: list[threading.Thread] = []
        atexit.register(self.close)  # before Ray shuts down
        try:
            for loading in [self._load(replica) for replica in self._replicas]:
                _wait_until_loaded(loading)
        except BaseException:
            self.close()
            raise
        self._ready = list(self._replicas)
        for index in range(len(groups)):
            thread = threading.Thread(target=self._supervise, args=(index,), name="puna replica", daemon=True)
            self._threads.append(thread)
            thread.start()

    def fingerprint(self, with_draft: bool) -> NoReturn:
        raise UnsupportedError("a state cannot be saved or loaded on a cluster; load the model on one machine for that")

    def submit(self, request: Request, emit: Callable[[Event], None]) -> RequestHandle:
        routed = _RoutedRequest(RequestHandle(emit), Resumable(request, self._diffusion))
        with self._lock:
            if self._closed.is_set():
                refuse_closed()
            self._route(routed)
        return routed.handle

    def close(self) -> None:
        """Requests that have not finished end with an error."""
        error = RequestError("the model was closed before this request finished")
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            for replica in self._replicas:
                replica.connection.close(error)
            self._fail_waiting(error)
        atexit.unregister(self.close)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join()

    def _route(self, routed: _RoutedRequest) -> None:
        if not self._ready:
            self._waiting.append(routed)
            return
        request = routed.resumable.rest()
        replica = routing.choose(self._ready, routing.key_of(request))
        call_id = replica.connection.client.open(request, partial(self._on_message, replica))
        replica.requests[call_id] = routed
        replica.jobs += routed.jobs

    def _on_message(self, replica: _RemoteReplica, message: WorkerMessage) -> None:
        with self._lock:
            if not (routed := replica.requests.get(message.call_id)):  # the model was closed meanwhile
                return
            if isinstance(message, Output):
                for event in routed.resumable.fresh(message.value):
                    routed.losses = 0
                    routed.handle.emit(event)
            elif isinstance(message, End):
                replica.forget(message.call_id)
                if isinstance(message.error, _ReplicaLostError):
                    self._fail_over(routed)
                else:
                    routed.handle.emit(message.error)

    def _fail_over(self, routed: _RoutedRequest) -> None:
        routed.losses += 1
        if routed.losses < _MOST_LOSSES:
            self._route(routed)
        else:
            routed.handle.emit(ResourceError(f"{_MOST_LOSSES} workers in turn were lost with this request"))

    def _supervise(self, index: int) -> None:
        while not self._closed.is_set():
            replica = self._replicas[index]
            try:
                self._pass_on_cancellations(replica)
                replica.connection.poll()
            except RayError as error:
                self._drop(replica, error)
                self._replace(index)

    def _pass_on_cancellations(self, replica: _RemoteReplica) -> None:
        with self._lock:
            for call_id in [call_id for call_id, routed in replica.requests.items() if routed.handle.cancelled]:
                replica.connection.client.cancel(call_id)
                replica.forget(call_id)

    def _drop(self, replica: _RemoteReplica, error: RayError) -> None:
        """Its pipeline stages end with it."""
        with self._lock:
            if self._closed.is_set():
                return
            resumed = len(replica.requests)
            log.warning("a worker was lost (%s); it is replaced, and %d requests resume", cause(error), resumed)
            self._ready.remove(replica)
            replica.connection.close(_ReplicaLostError())

    def _replace(self, index: int) -> None:
        """Goes on trying, since a node may yet join."""
        placements = self._replicas[index].placements
        for attempt in count(1):
            if self._closed.wait(0 if attempt == 1 else _SECONDS_BETWEEN_STARTS):
                return
            try:
                placements = self._nodes.renewed(placements)
                self._restart(index, placements)
                return
            except PunaError as error:
                if attempt == _STARTS:
                    log.warning("a lost worker cannot be replaced yet: %s", error)
                with self._lock:
                    if attempt >= _STARTS:
                        self._fail_waiting(ResourceError(f"the model has no worker left: {error}"))

    def _restart(self, index: int, placements: list[Placement]) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            replica = self._replicas[index] = _RemoteReplica(placements)
        try:
            _wait_until_loaded(self._load(replica))
        except PunaError as error:
            replica.connection.close(error)
            raise
        with self._lock:
            self._ready.append(replica)
            for routed in self._take_waiting():
                self._route(routed)

    def _load(self, replica: _RemoteReplica) -> Any:
        return replica.connection.actor.load.remote(self._preparing, replica.placements)

    def _take_waiting(self) -> list[_RoutedRequest]:
        waiting = self._waiting
        self._waiting = []
        return waiting

    def _fail_waiting(self, error: PunaError) -> None:
        for routed in self._take_waiting():
            routed.handle.emit(error)


def _wait_until_loaded(loading: Any) -> None:
    try:
        ray.get(loading)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, PunaError):
            raise error.cause from None
        raise ResourceError(f"a worker failed to start ({cause(error)}); see Ray's logs on its node") from error
