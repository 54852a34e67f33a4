"""Engines that die, clients that leave, a full queue, memory and signals."""

import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import httpx
import pytest
from support.serving import eventually, gone, serving

import puna
from puna.server import streams, wire_formats
from puna.server.memory import OWN_BYTES, Lease, MemoryBudget

# Far more work than any test waits for.
ENDLESS = {"prompt": ["Hi"] * 4, "n": 128, "ignore_eos": True, "n_predict": -1, "stream": True}
LONG = {"prompt": "Hi", "ignore_eos": True, "n_predict": 2000, "n": 4, "stream": True}


@pytest.fixture(scope="module")
def own(model):
    with serving(model, "--threads", 1, "--max-requests", 2) as running:
        yield running


def test_a_dead_engine_fails_its_requests_and_is_started_again(own, model):
    with ThreadPoolExecutor(1) as pool, own.http.client.stream("POST", "/completion", json=ENDLESS) as streamed:
        whole = pool.submit(own.http.send, "/completion", ENDLESS | {"stream": False})
        eventually(lambda: own.metric("requests_processing") == 2)
        (engine,) = own.engines()
        engine.kill()
        *_, last = filter(None, streamed.iter_lines())
    assert "process ended" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert "process ended" in own.http.refused(whole.result(), [500])
    own.http.assert_answers(model)
    assert [again.pid != engine.pid for again in own.engines()] == [True]


@contextmanager
def stalled(own, model):
    """No request can finish meanwhile."""
    own.http.assert_answers(model)
    (engine,) = own.engines()
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


@pytest.mark.parametrize("path", ["/completion", "/api/chat", "/v1/messages"])
def test_a_full_queue_refuses_and_frees_the_places_of_those_who_leave(own, model, path):
    body = json.dumps({"model": model, "prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]})
    with stalled(own, model):
        with ExitStack() as clients:
            for _ in range(2):
                client = clients.enter_context(closing(HTTPConnection(own.url.removeprefix("http://"))))
                client.request("POST", path, body)
            eventually(lambda: own.metric("requests_processing") == 2)
            response = own.http.send("/v1/completions", {"prompt": "Hi"})
            assert "busy" in own.http.refused(response, [503]) and response.headers["retry-after"]
            assert own.http.client.get("/health").json() == {"status": "ok"}
        eventually(lambda: own.metric("requests_processing") == 0)
    own.http.assert_answers(model)


@pytest.mark.parametrize("stream", [True, False])
def test_the_engine_stops_working_for_a_client_that_left(own, model, stream):
    own.http.assert_answers(model)
    finished = own.metric("tokens_predicted_total")
    own.http.abandon("/completion", [ENDLESS | {"stream": stream}], after=0.3)
    eventually(lambda: own.metric("requests_processing") == 0)
    eventually(lambda: not any(slot["is_processing"] for slot in own.http.client.get("/slots").json()))
    (engine,) = own.engines()
    eventually(lambda: engine.cpu_percent(0.1) == 0)
    assert own.metric("tokens_predicted_total") - finished < 2000 * 64


def test_a_client_that_stops_reading_loses_its_place(own, model):
    body = json.dumps(LONG | {"n_predict": 150, "n_probs": 128}).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(own.url.rpartition(":")[2])))
        client.sendall(
            b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        assert client.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: own.metric("requests_processing") == 0)


@pytest.mark.parametrize("reads", [True, False])
def test_a_stream_holds_only_so_much(monkeypatch, reads):
    monkeypatch.setattr(streams, "PATIENCE", 5 if reads else 0.01)
    released = asyncio.Event()
    sent = []

    async def frames():
        for _ in range(20):
            yield {"text": "a" * (1 << 20)}

    async def release():
        released.set()

    async def send(message):
        sent.append(message.get("body", b""))
        if not reads:
            await released.wait()

    stream = streams.Stream(frames(), wire_formats.wire_format_of("/api/"), release, Lease(MemoryBudget(1 << 30)))
    asyncio.run(stream.stream_response(send))
    lines = b"".join(sent).splitlines()
    assert (len(lines), b"fell 4 MiB behind" in lines[-1]) == ((20, False) if reads else (5, True))


def test_a_request_may_choose_how_its_model_is_loaded(own, model):
    def engine(**options):
        response = own.http.send("/api/generate", {"model": model, "options": options})
        assert response.status_code == 200 and "puna-unused-fields" not in response.headers
        return {each.pid for each in own.engines()}

    first = engine()
    both = engine(num_thread=1, num_gpu=0)
    assert first < both == engine(num_thread=1, num_gpu=0, num_ctx=100) == engine()
    own.http.post("/api/generate", {"model": model, "keep_alive": 0})
    eventually(lambda: not own.engines())


def test_an_idle_model_is_unloaded_and_a_busy_one_finishes_first(own, model):
    assert own.http.post("/api/generate", {"model": model, "keep_alive": "50ms"})["done_reason"] == "load"
    eventually(lambda: not own.engines())
    with own.http.client.stream("POST", "/completion", json=LONG) as streamed:
        own.http.post("/api/chat", {"model": model, "keep_alive": 0})
        assert own.loaded() == []
        assert streamed.read().count(b'"stop_type":"limit"') == 4
    eventually(lambda: not own.engines())


def test_loading_stops_when_nobody_waits_for_it(own, model):
    own.http.post("/api/generate", {"model": model, "keep_alive": 0})
    own.http.abandon("/completion", [ENDLESS], after=0.05)
    eventually(lambda: own.metric("requests_deferred") == 0 and not own.engines())
    assert own.loaded() == []


@pytest.mark.slow
def test_a_model_makes_way_when_memory_is_needed(model, thinker):
    def enough(memory):
        try:
            plan = puna.fit(model, memory=memory)
        except puna.ResourceError:
            return False
        return not plan.mapped and plan.context == plan.wanted_context

    memory = next(size for size in range(100 << 20, 200 << 20, 1 << 19) if enough(size))
    with (
        serving(model, thinker, "--threads", 1, "--memory", OWN_BYTES + memory) as running,
        ThreadPoolExecutor(1) as pool,
    ):
        with running.http.client.stream("POST", "/completion", json=LONG) as streamed:
            other = pool.submit(running.http.assert_answers, thinker)
            assert streamed.read().count(b'"stop_type":"limit"') == 4
        other.result()
        assert running.loaded() == [thinker] and len(running.engines()) == 1


def test_a_model_takes_the_spare_process_unless_that_has_died(model):
    with serving(model, "--threads", 1, "--keep-alive", -1) as running:
        (spare,) = eventually(running.process.children)
        running.http.assert_answers(model)
        assert running.engines() == [spare]
        (second,) = eventually(lambda: set(running.process.children()) - {spare})
        for process in (spare, second):
            process.kill()
        eventually(lambda: not running.process.children() and not running.loaded())
        running.http.assert_answers(model)


def test_sigterm_drains(model):
    with serving(model, "--threads", 1) as running:
        with running.http.client.stream("POST", "/completion", json=LONG) as streamed:
            children = running.process.children(recursive=True)
            running.process.terminate()
            assert streamed.read().count(b'"stop_type":"limit"') == 4
        assert running.process.wait() == 0
        eventually(lambda: all(map(gone, children)))


def test_engines_do_not_outlive_a_killed_server(model):
    with serving(model, "--threads", 1) as running:
        running.http.post("/apply-template", {"messages": [{"role": "user", "content": "Hi"}]})
        with running.http.client.stream("POST", "/completion", json=ENDLESS) as streamed:
            children = running.process.children(recursive=True)
            os.kill(running.process.pid, signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                streamed.read()
        assert len(children) == 4  # the engine, its workers for templates and grammars, and the spare
        eventually(lambda: all(map(gone, children)))


def test_a_draft_model_changes_no_reply(own, model):
    body = {"prompt": "Hi", "n_predict": 200, "ignore_eos": True, "temperature": 1, "seed": 1}
    with serving(model, "--threads", 1, "--draft", model) as drafting:
        assert drafting.http.post("/completion", body)["content"] == own.http.post("/completion", body)["content"]
        sizes = [each.http.client.get("/api/ps").json()["models"][0]["size"] for each in (drafting, own)]
    assert sizes[0] > sizes[1]
