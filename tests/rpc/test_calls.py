"""A real worker behind each client: over a socket pair, blocking and on an event loop, and within one process."""

import asyncio
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import pytest

import puna
from puna.errors import PunaError, RequestError, ResourceError
from puna.results import Logprob, Piece, Usage
from puna.rpc import in_process
from puna.rpc.byte_stream import AsyncConnection, BlockingConnection, serve
from puna.rpc.encoding import decode_worker_message, encode
from puna.rpc.protocol import Cancel, End, Open, Output
from puna.rpc.worker import RpcWorker, start_loop
from puna.text.grammar.tasks import BudgetError
from puna.tool_calls import ToolCallDelta

PATIENCE = 60
PIECE = Piece(
    "é",
    [7],
    [Logprob(7, -0.25, {7: -0.25, 9: -float("inf")})],
    finish_reason="tool_calls",
    usage=Usage(3, 1, 2, 0, 0.5, 0.25),
    tool_calls=[ToolCallDelta(0, "{}", "id", "name", True)],
    unenforced=("schema.a",),
)


class Job(msgspec.Struct):
    verb: str
    count: int = 0
    path: Path | None = None


class Handler:
    def __init__(self):
        self.cancelled = queue.SimpleQueue()

    async def __call__(self, job, call):
        match job.verb:
            case "count":
                for number in range(job.count):
                    call.send(number)
                    await asyncio.sleep(0)
            case "piece":
                call.send(PIECE)
            case "path":
                call.send(job.path)
            case "huge":
                call.send(1 << 64)
            case "overflow":
                call.send(0)
                raise puna.ContextError("too long", 9, 8)
            case "reserve" | "wait":
                await self._wait(job, call)

    async def _wait(self, job, call):
        granted = asyncio.Future()
        call.on_grant = granted.set_result
        call.reserve(job.count) if job.verb == "reserve" else call.send(0)
        try:
            call.send(await granted)
        except asyncio.CancelledError:
            self.cancelled.put(job.count)
            raise
        call.shrink(1)


@pytest.fixture(scope="module")
def loop():
    loop = start_loop("test worker")
    yield loop
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture
def handler():
    return Handler()


@contextmanager
def served(handler, loop):
    """The client's socket, and the worker's."""
    ours, theirs = socket.socketpair()
    with ours, theirs, theirs.makefile("rb") as reader:
        thread = threading.Thread(target=serve, args=(reader, theirs.makefile("wb"), Job, handler, loop), daemon=True)
        thread.start()
        yield ours, theirs
        ours.close()
        thread.join(PATIENCE)
        assert not thread.is_alive()


@pytest.fixture
def sockets(handler, loop):
    with served(handler, loop) as pair:
        yield pair


@pytest.fixture
def connection(sockets):
    with closing(BlockingConnection(sockets[0])) as connection:
        yield connection


@pytest.fixture(params=["socket", "in process"])
def client(request, handler, loop):
    if request.param == "socket":
        return request.getfixturevalue("connection").client
    return in_process.connect(handler, loop)


def test_threads_share_a_client_and_each_gets_its_own_results(client):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda count: list(client.iterate(Job("count", count), int)), range(40)))
    assert results == [list(range(count)) for count in range(40)]
    assert not client.has_calls


def test_public_results_and_paths_cross_as_they_are(client):
    (piece,) = client.iterate(Job("piece"), Piece)
    assert piece == PIECE and piece.usage.prompt_seconds == 0.5
    path = Path("not utf-8 \udcff")
    assert list(client.iterate(Job("path", path=path), Path)) == [path]


def test_an_error_follows_the_results_and_keeps_its_class_and_counts(client):
    results = client.iterate(Job("overflow"), int)
    assert next(results) == 0
    with pytest.raises(puna.ContextError, match="too long") as raised:
        next(results)
    assert (raised.value.tokens, raised.value.context) == (9, 8)


def test_closing_the_results_cancels_only_that_call(client, handler):
    first, second = (client.iterate(Job("wait", number), int) for number in (1, 2))
    assert (next(first), next(second)) == (0, 0)
    second.close()
    assert handler.cancelled.get(timeout=PATIENCE) == 2
    assert list(client.iterate(Job("reserve", 5), int)) == [5]
    assert handler.cancelled.empty() and client.has_calls
    first.close()


@pytest.mark.parametrize(
    ("sent", "kind", "message"),
    [
        (Job("count", 1 << 64), RequestError, "more than 64 bits"),
        ({"verb": 7}, RequestError, "cannot read the request"),
        (Job("huge"), PunaError, "failed with OverflowError"),
    ],
)
def test_what_cannot_cross_fails_only_its_own_call(connection, sent, kind, message):
    with pytest.raises(kind, match=message):
        list(connection.client.iterate(sent, int))
    assert not connection.client.has_calls
    assert list(connection.client.iterate(Job("count", 2), int)) == [0, 1]


def test_a_worker_that_dies_within_a_message_fails_open_and_later_calls(connection, sockets):
    results = connection.client.iterate(Job("wait"), int)
    next(results)
    sockets[1].sendall(encode(Output(0, 1))[:-1])
    sockets[1].shutdown(socket.SHUT_RDWR)
    for failing in (results, connection.client.iterate(Job("count"), int)):
        with pytest.raises(ResourceError, match="has closed"):
            next(failing)


def test_a_client_that_leaves_cancels_its_calls(connection, handler):
    results = connection.client.iterate(Job("wait", 3), int)
    next(results)
    connection.close()
    assert handler.cancelled.get(timeout=PATIENCE) == 3


def test_on_an_event_loop_memory_is_held_before_it_is_granted(sockets, handler):
    held = []

    async def hold(size):
        if size > 100:
            raise ResourceError("too much")
        held.append(size)

    async def run():
        reader, writer = await asyncio.open_connection(sock=sockets[0])
        connection = AsyncConnection(reader, writer)
        listening = asyncio.create_task(connection.listen())
        assert await connection.client.ask(Job("reserve", 100), int, hold) == 100
        with pytest.raises(ResourceError, match="too much"):
            await connection.client.ask(Job("reserve", 101), int, hold)
        assert await asyncio.to_thread(handler.cancelled.get, timeout=PATIENCE) == 101
        sockets[1].shutdown(socket.SHUT_RDWR)
        await listening

    asyncio.run(asyncio.wait_for(run(), PATIENCE))
    assert held == [100, 1]


def test_a_batch_wakes_the_transport_once_and_a_finished_call_is_silent():
    calls = []
    wakes = []
    worker = RpcWorker(lambda request, call: calls.append(call), lambda: wakes.append(True))
    for call_id in range(2):
        worker.receive(Open(call_id, None))
    for call in calls:
        call.send("early")
    worker.receive(Cancel(0))
    calls[1].end()
    for call in calls:
        call.send("late")
    assert worker.take_batch() == [Output(0, "early"), Output(1, "early"), End(1)]
    assert len(wakes) == 1 and not worker.has_calls


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (BudgetError("too much"), RequestError, "too much"),
        (puna.ModelFileError("in \udcff"), puna.ModelFileError, "in \\udcff"),
        (KeyError("a secret prompt"), PunaError, "the worker failed with KeyError"),
    ],
)
def test_an_error_crosses_as_its_nearest_public_class(error, kind, message):
    crossed = decode_worker_message(encode(End(0, error))[4:]).error
    assert (type(crossed), str(crossed)) == (kind, message)
