"""No request changes another's answer, takes the server's memory or outlasts a hung process."""

import asyncio
import socket
from collections import Counter
from contextlib import ExitStack
from hashlib import sha256
from http.client import HTTPResponse
from pathlib import Path
from select import select

import psutil
import pytest
from support.serving import eventually, gone, serving
from support.variants import LONG

import puna
from puna import store
from puna.engine.engine import Engine
from puna.engine.messages import Rows
from puna.errors import PunaError
from puna.graph.step import MAX_RUNS
from puna.rpc import in_process
from puna.server.memory import OWN_BYTES
from puna.server.messages import Complete, Detokenize, Load, ModelInfo, ServedPiece
from puna.server.pool import supervisor
from puna.server.pool.loaded_model import LoadPreferences
from puna.server.pool.model_pool import ModelPool
from puna.server.worker.service import ModelService

MIB = 1 << 20
WORDS = "The quick brown fox jumps over the lazy dog. "


@pytest.fixture(scope="module")
def small(model, thinker):
    """It has memory for two tiny models, and little for requests."""
    with serving(model, thinker, "--threads", 1, "--max-requests", 2, "--memory", OWN_BYTES + 320 * MIB) as running:
        yield running


def user(text):
    return {"role": "user", "content": text}


def chat(server, model, messages, options=(), **more):
    options = {"num_predict": 4, "temperature": 0, **dict(options)}
    return server.send("/api/chat", {"model": model, "messages": messages, "stream": False, "options": options} | more)


def test_one_clients_num_ctx_does_not_change_anothers_reply(server, model):
    history = [user(WORDS * 9), {"role": "assistant", "content": "Yes."}, user("And?")]
    data = Path(model).read_bytes()
    server.client.post(f"/api/blobs/{(digest := 'sha256:' + sha256(data).hexdigest())}", content=data)
    recipe = {"model": "narrow", "files": {"model.gguf": digest}, "parameters": {"num_ctx": 128}, "stream": False}
    server.post("/api/create", recipe)
    first, wide, again = (chat(server, "narrow", history, options).json() for options in ({}, {"num_ctx": LONG}, {}))
    server.client.request("DELETE", "/api/delete", json={"model": "narrow"})
    assert (first["dropped_messages"], "dropped_messages" in wide) == (2, False)
    assert [again[key] == first[key] for key in ("message", "dropped_messages", "prompt_eval_count")] == [True] * 3


def test_a_model_has_the_same_context_beside_another(small, model, thinker):
    for name in (model, thinker):
        small.http.assert_answers(name)
    assert [each["context_length"] for each in small.http.client.get("/api/ps").json()["models"]] == [LONG, LONG]


def test_preferences_for_speed_do_not_load_a_second_copy_beside_a_busy_one(model):
    async def run():
        pool = ModelPool({}, {}, 60)
        stored = store.as_stored(model)
        preferences = LoadPreferences(parameters={"num_thread": 1, "draft_num_predict": 0, "num_gpu": 0})
        try:
            async with pool.use(stored, LoadPreferences()) as busy, pool.use(stored, preferences) as joined:
                assert joined is busy
            async with pool.use(stored, preferences) as own:
                assert own is not busy
        finally:
            await pool.close()

    asyncio.run(asyncio.wait_for(run(), 120))


def test_unfinished_uploads_make_way_for_newcomers(small, model):
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n{"
    with ExitStack() as stack:
        address = ("127.0.0.1", int(small.url.rpartition(":")[2]))
        uploads = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(3)]
        for upload in uploads:
            upload.sendall(head)
        newcomer = {"content": WORDS * 1000, "model": model}
        eventually(lambda: small.http.send("/tokenize", newcomer).is_success and len(select(uploads, [], [], 0)[0]) > 1)
        answers = [HTTPResponse(upload) for upload in select(uploads, [], [], 0)[0]]
        for answer in answers:
            answer.begin()
        assert [(answer.status, b"busy" in answer.read()) for answer in answers] == [(503, True)] * 2


def test_what_cannot_fit_in_memory_is_refused_with_the_remedy(small, model):
    large_body = {"content": " " * (31 * MIB)}
    large_reply = {"prompt": [9] * 1000, "echo": True, "logprobs": 128, "n": 128, "max_tokens": 0}
    for path, body in (("/tokenize", large_body), ("/v1/completions", large_reply)):
        assert "--memory" in small.http.refused(small.http.send(path, body | {"model": model}), [413])
    small.http.assert_answers(model)


@pytest.mark.parametrize(("item", "count", "limit"), [({}, 1 << 19, "524288 texts"), (0, 1 << 22, "4194304 values")])
def test_the_values_in_a_body_are_limited(server, item, count, limit):
    assert limit in server.refused(server.send("/completion", {"prompt": "Hi", "unused": [item] * count}), [413])


def test_a_large_setting_is_not_multiplied_by_the_choices(server):
    body = {"prompt": "Hi", "n_predict": 1, "n": 3, "stop": ["a" * 4096, "b"], "top_k": 7}
    settings = [choice["generation_settings"] for choice in server.post("/completion", body)]
    assert [("stop" in each, each["top_k"]) for each in settings] == [(True, 7), (False, 7), (False, 7)]
    assert "response_fields" in server.refused(server.send("/completion", body | {"response_fields": ["a"] * 257}))


def test_a_long_text_is_tokenized_in_parts(server, model):
    text = (WORDS + "é😀\n") * 5000
    tokenizer = puna.load_tokenizer(model)
    tokens = server.post("/tokenize", {"content": text, "with_pieces": True, "add_special": True})["tokens"]
    assert [token["id"] for token in tokens] == tokenizer.tokenize(text, add_special=True)
    assert server.post("/detokenize", {"tokens": tokenizer.tokenize(text)})["content"] == text
    assert server.post("/tokenize", {"content": ""}) == {"tokens": []}


FAR_TOO_LONG = WORDS * 100_000
TOOL = {"type": "function", "function": {"name": "f", "description": FAR_TOO_LONG}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/chat", {"messages": [user("Hi"), user(FAR_TOO_LONG)]}),
        ("/api/chat", {"messages": [{"role": "system", "content": FAR_TOO_LONG}, user("Hi")]}),
        ("/api/chat", {"messages": [user("Hi")], "tools": [TOOL]}),
        ("/v1/chat/completions", {"messages": [user("")] * 40_000}),
        ("/completion", {"prompt": [9, FAR_TOO_LONG]}),
        ("/api/generate", {"prompt": "Hi", "suffix": FAR_TOO_LONG}),
    ],
)
def test_text_far_past_the_context_is_counted_only_until_that_is_clear(server, model, path, body):
    response = server.send(path, body | {"model": model})
    assert response.status_code == 400
    assert LONG < int(response.text.partition("has over ")[2].split()[0]) < 40_000


def test_a_long_history_loses_the_same_turns_as_a_short_one(server, model):
    recent = [turn for i in range(100) for turn in (user(f"{i} {WORDS}"), {"role": "assistant", "content": "Yes."})]
    system = [{"role": "system", "content": "Be brief."}]
    distant = [user(FAR_TOO_LONG * 4), *recent * 50]
    short, long = (chat(server, model, system + old + recent).json() for old in ([], distant))
    assert long["dropped_messages"] == short["dropped_messages"] + len(distant)
    assert (long["message"], long["prompt_eval_count"]) == (short["message"], short["prompt_eval_count"])


def test_the_prompts_of_a_call_are_one_request_and_their_logits_come_a_few_at_a_time(model, monkeypatch):
    handles = []
    rows = []
    pieces = []
    submit = Engine.submit

    def watched(engine, request, emit):
        def note(event):
            rows.extend([len(event.values)] if isinstance(event, Rows) else [])
            emit(event)

        handles.append(submit(engine, request, note))
        return handles[-1]

    async def run():
        service = ModelService()
        client = in_process.connect(service.handle, asyncio.get_running_loop())
        await client.ask(Load(model=store.as_stored(model), settings={"threads": 1}), ModelInfo)
        for _ in range(2):
            call = Complete(prompts=[[9] * 300] * 3, options={"max_tokens": 1, "logprobs": 1}, score_prompt=True)
            pieces.extend([piece async for piece in client.stream(call, ServedPiece)])
        service._model.close()

    monkeypatch.setattr(Engine, "submit", watched)
    asyncio.run(run())
    assert list(Counter(handle.group for handle in handles).values()) == [6, 6]
    assert (max(rows), sum(rows)) == (MAX_RUNS, 6 * 300)
    assert sum(handle.rows_taken for handle in handles) == len(rows)
    assert [len(piece.prompt_info.logprobs) for piece in pieces] == [300] * 6


def test_a_worker_gives_the_pieces_of_the_python_interface(model):
    options = {"max_tokens": 5, "logprobs": 2, "seed": 1, "temperature": 1, "cache": False}
    call = Complete(prompts=["Hi"], options=options, stream=True, with_prompt=True, logprob_format=None)

    async def run():
        pool = ModelPool({"threads": 1}, {}, 60)
        try:
            async with pool.use(store.as_stored(model), LoadPreferences()) as loaded:
                return [piece async for piece in loaded.process.client.stream(call, puna.Piece)]
        finally:
            await pool.close()

    with puna.load(model, threads=1) as local:
        assert asyncio.run(asyncio.wait_for(run(), 120)) == list(local.stream("Hi", **options))


def test_a_stopped_process_is_ended_and_another_started(model, monkeypatch):
    async def detokenize(pool, stop):
        async with pool.use(store.as_stored(model), LoadPreferences()) as loaded:
            process = psutil.Process(loaded.process._child.pid)
            if not stop:
                return await loaded.process.client.ask(Detokenize(tokens=[]), str)
            process.suspend()
            monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.001)
            asking = asyncio.create_task(loaded.process.client.ask(Detokenize(tokens=[]), str))
            while not pool.supervisor.stalled:
                await asyncio.sleep(0)
            with pytest.raises(PunaError, match="hung"):
                await asking
            monkeypatch.undo()
            return gone(process)

    async def run():
        pool = ModelPool({"threads": 1}, {}, 60)
        try:
            return await detokenize(pool, stop=True), await detokenize(pool, stop=False), pool.supervisor.stalled
        finally:
            await pool.close()

    assert asyncio.run(asyncio.wait_for(run(), 120)) == (True, "", [])
