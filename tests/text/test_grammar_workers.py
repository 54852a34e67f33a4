"""No grammar can stall, kill or change another request. Tests wait for events, and assert nothing about time."""

import asyncio
import ctypes
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import psutil
import pytest
from support.tiny import long
from text.guides import allowed, guidance_for
from text.test_constraints import TOKENIZER

import puna
from puna import quota
from puna.rpc.encoding import HEADER, decode_worker_message, encode
from puna.rpc.protocol import End
from puna.text import guide as guides
from puna.text.grammar import isolation, pool, repairs, schema
from puna.text.grammar.callers import in_own_thread
from puna.text.grammar.isolation import isolated
from puna.text.grammar.matchers import look_ahead
from puna.text.grammar.tasks import BudgetError, Task, Workload
from puna.text.grammar.worker import run_call
from puna.text.guide import Guidance, Guides

STEADY = {"regex": "([a-f]{5}, forced ){20}", "seed": 1, "temperature": 5}
ENDLESS = 'root ::= "a" root'  # llguidance forces its letters until memory runs out
SPIN = hashlib.pbkdf2_hmac, "sha256", b"", b"", 2**31 - 1


@pytest.fixture(scope="module")
def model():
    with puna.load(long("llama").gguf, threads=1) as model:
        yield model


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    """A pool and a cache that earlier tests have left nothing in."""
    own = pool.Pool()
    monkeypatch.setitem(pool._pools, os.getpid(), own)
    monkeypatch.setattr(isolation, "_results", isolation._Results())
    release = own.hold()
    yield own
    release()


def eventually(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError("it never happened")


def process_of(worker):
    return eventually(lambda: worker._process)


def busy(workers):
    with workers.lock:
        return [worker for worker in workers._workers if worker.tasks] + workers._queue


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.tokens]


def test_the_callers_process_never_loads_llguidance():
    script = f"""if True:
        import sys, puna
        with puna.load({str(long("llama").gguf)!r}, threads=1) as model:
            tool = dict(name="f", parameters=dict(properties=dict(a=dict(pattern="(?=a)"))))
            for options in dict(schema=dict(type="null")), dict(regex="a"), dict(grammar='root ::= "a"'), dict(tools=[tool]):
                model.chat("Hi", max_tokens=4, **options)
        assert "llguidance" not in sys.modules
    """  # noqa: E501
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_runaway_grammar_ends_alone(model, workers):
    expected = model.generate("Hi", **STEADY).tokens
    with ThreadPoolExecutor(1) as threads:
        runaway = threads.submit(model.generate, "Hi", grammar=ENDLESS)
        while not runaway.done():
            assert model.generate("Hi", **STEADY).tokens == expected
            assert len(workers._workers) <= pool.MAX_WORKERS
    with pytest.raises(puna.RequestError, match=r"MiB of memory|seconds"):
        runaway.result()


class Ledger(quota.Quota):
    def __init__(self, room):
        self.room = room
        self.charges = []

    def charge(self, size):
        if size > self.room:
            raise puna.RequestError("no room")
        self.charges += [size] * bool(size)


def under(ledger, function, *arguments, **options):
    context = copy_context()
    context.run(quota.current.set, ledger)
    return context.run(function, *arguments, **options)


def test_a_worker_grows_only_by_what_the_request_is_granted(model, workers):
    more = pool.MAX_MEMORY - pool.USUAL_MEMORY
    # It holds 100 MiB until it has been measured.
    hungry = eval, "[b'x' * (100 << 20), __import__('time').sleep(0.5), 7][2]"
    with pytest.raises(puna.ResourceError, match="no room"):
        under(Ledger(more - 1), isolated, *hungry)
    assert under(ledger := Ledger(more), isolated, *hungry) == 7
    assert ledger.charges == [more, -more]
    eventually(lambda: not any(worker.granted for worker in workers._workers))
    with pytest.raises(puna.ResourceError, match="no room"):
        under(Ledger(more - 1), model.generate, "Hi", grammar=ENDLESS)
    under(Ledger(more - 1), model.generate, "Hi", **STEADY)


def test_waiting_for_the_processor_spends_no_budget(monkeypatch):
    monkeypatch.setattr(pool, "MAX_SECONDS", 0.02)
    assert isolated(time.sleep, 1) is None


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
def test_a_fault_of_the_machine_is_not_held_against_a_grammar(monkeypatch, name):
    """A `BudgetError` would be remembered, and would loosen a tool's grammar."""
    isolated(abs, 1)
    monkeypatch.setattr(pool, "_STALLED_SECONDS", 0.5 if name == "SIGSTOP" else 30)
    with pytest.raises(puna.ResourceError, match="send the request again"):
        isolated(signal.raise_signal, getattr(signal, name))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_process_has_workers_of_its_own():
    script = f"""if True:
        import os, puna
        def reply(model):
            return model.generate("Hi", regex="[a-f]{{20}}", seed=1).text
        path = {str(long("llama").gguf)!r}
        with puna.load(path, threads=1) as model:
            expected = reply(model)
            if not os.fork():
                with puna.load(path, threads=1) as own:
                    raise SystemExit(reply(own) != expected)
            assert os.wait()[1] == 0 and reply(model) == expected
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_crash_ends_its_own_task():
    (guide,) = Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab][cd][ef]"), 1)
    guide.replay(b"a")
    with pytest.raises(BudgetError, match="crashed"):
        isolated(ctypes.string_at, 1)
    guide.replay(b"c")
    assert allowed(guide, TOKENIZER) == list(b"ef")


def test_a_task_past_its_time_is_stopped(monkeypatch, workers):
    monkeypatch.setattr(pool, "MAX_SECONDS", 0.2)
    with pytest.raises(BudgetError, match=r"0\.2 seconds"):
        isolated(*SPIN)
    assert not busy(workers)


@pytest.mark.parametrize("logprobs", [None, 1])
def test_replies_are_the_same_when_workers_are_killed(model, workers, logprobs):
    options = STEADY | {"n": 3, "logprobs": logprobs}
    expected = model.generate("Hi", **options)
    found = {0: [], 1: [], 2: []}
    for number, piece in enumerate(model.stream("Hi", **options)):
        found[piece.choice] += piece.tokens
        if number in (3, 100):
            for worker in list(workers._workers):
                worker.child.kill()
    assert list(found.values()) == [choice.tokens for choice in expected.choices]


def test_a_matcher_is_rebuilt_from_a_long_history(workers):
    (guide,) = Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab]{200}[cd]"), 1)
    guide.replay(b"ab" * 99 + b"a")
    for worker in list(workers._workers):
        worker.child.kill()
    guide.replay(b"b")
    assert allowed(guide, TOKENIZER) == list(b"cd")


def test_a_request_whose_mask_is_late_sits_steps_out(model, workers):
    options = {"regex": "[a-f]{400}", "seed": 2}
    expected = model.generate("Hi", **options).tokens
    others = [model.generate("Ho", max_tokens=20, seed=1).tokens, model.generate("Hi", **STEADY).tokens]
    pieces = model.stream("Hi", **options)
    first = next(pieces)
    (home,) = [process_of(worker) for worker in workers._workers if worker.tenants]
    home.suspend()
    try:
        assert [model.generate("Ho", max_tokens=20, seed=1).tokens, model.generate("Hi", **STEADY).tokens] == others
        assert model._runtime.engine.activity().busy
    finally:
        home.resume()
    assert tokens_of([first, *pieces]) == expected


def test_slow_work_is_confined_to_a_low_priority_and_stops_when_its_callers_leave(model, workers):
    async def run():
        expected = await model.agenerate("Hi", **STEADY)
        slow = [asyncio.create_task(in_own_thread(partial(isolated, *SPIN, size))) for size in range(1, 41)]
        worker = await asyncio.to_thread(eventually, lambda: next((w for w in workers._workers if w.slow), None))
        process = process_of(worker)
        eventually(lambda: process.nice() != psutil.Process().nice())
        assert (await model.agenerate("Hi", **STEADY)).tokens == expected.tokens
        assert (await model.achat("Hi", schema={"const": "new"})).parsed == "new"
        assert len(workers._workers) <= pool.MAX_WORKERS and not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)
        return process

    process = asyncio.run(run())
    eventually(lambda: not busy(workers) and not process.is_running())


def test_leaving_stops_a_grammar_that_is_being_compiled(model, workers, monkeypatch):
    monkeypatch.setattr(pool, "USUAL_MEMORY", 1 << 40)
    monkeypatch.setattr(pool, "_MAX_CRASHES", 10**6)  # so that nothing else can end it

    async def run():
        asking = asyncio.create_task(model.agenerate("Hi", grammar=ENDLESS))
        await asyncio.to_thread(eventually, lambda: any(worker.stuck for worker in workers._workers))
        asking.cancel()

    asyncio.run(run())
    eventually(lambda: not busy(workers))


def test_a_cancelled_task_that_was_granted_memory_is_not_started_again(workers):
    cancelled = []
    workload = Workload(b"", lambda _: pickle.dumps((SPIN[0], SPIN[1:])), lambda: bool(cancelled))
    workload.granted = 1
    task = workers.submit(Task(workload, run_call))
    eventually(lambda: task.worker)
    cancelled.append(True)
    eventually(lambda: task.done)
    with pytest.raises(puna.RequestError, match="cancelled"):
        task.result()
    eventually(lambda: not busy(workers))


def test_masks_that_are_each_a_little_slow_move_to_the_slow_worker(workers, monkeypatch):
    monkeypatch.setattr(guides, "_USUAL_SECONDS", -0.1)
    monkeypatch.setattr(guides, "_TOLERATED_FACTOR", 0)
    (guide,) = Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab]{5}[cd]"), 1)
    guide.replay(b"ababa")
    assert guide._grammar.workload.home.slow and allowed(guide, TOKENIZER) == list(b"cd")


def test_a_grammar_whose_masks_are_quick_leaves_the_slow_worker(monkeypatch):
    monkeypatch.setattr(guides, "_USUAL_SECONDS", 1)
    (guide,) = Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab]{9}[cd]"), 1)
    workload = guide._grammar.workload
    workload.slow = True
    guide.replay(b"ab")
    assert workload.home.slow
    guide.replay(b"abababa")
    assert not workload.home.slow and allowed(guide, TOKENIZER) == list(b"cd")


def test_in_the_slow_worker_many_choices_hold_up_another_request_for_one_task(workers):
    many, one = (Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab]*"), n)[0]._grammar for n in (30, 1))
    many.workload.slow = one.workload.slow = True
    order = []
    many._notify = partial(order.append, "many")
    one._notify = partial(order.append, "one")
    with workers.lock:
        tasks = [many.submit(look_ahead, choice, []) for choice in range(30)] + [one.submit(look_ahead, 0, [])]
    eventually(lambda: len(order) == len(tasks))
    assert order.index("one") == 1


def test_masks_that_stay_slow_end_the_reply(monkeypatch):
    monkeypatch.setattr(guides, "_USUAL_SECONDS", -1.1 / guides._TOLERATED_FACTOR)
    (guide,) = Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab]*"), 1)
    guide.replay(b"aba")
    with pytest.raises(BudgetError, match="too long for each token"):
        guide.replay(b"b")


def test_the_server_takes_a_budget_error_for_a_bad_request():
    sent = encode(End(0, BudgetError("too much")))
    assert type(decode_worker_message(sent[HEADER.size :]).error) is puna.RequestError


def test_an_optional_grammar_that_fails_is_left_behind(caplog):
    broken = Guidance("start: missing", optional=True)
    for guide in Guides(TOKENIZER).make(broken, 2):
        assert len(allowed(guide, TOKENIZER)) == TOKENIZER.size
    assert "goes on without" in caplog.text


def test_one_caller_at_a_time_needs_one_worker(model, workers):
    for _ in range(3):
        model.chat("Hi", schema={"type": "boolean"})
        eventually(lambda: not any(worker.tenants for worker in workers._workers))
    assert len(workers._workers) == 1


def test_a_bad_keyword_is_found_with_work_that_is_linear_in_the_schema(monkeypatch):
    compiled = []
    fault = repairs.fault
    monkeypatch.setattr(repairs, "fault", lambda source: compiled.append(len(source)) or fault(source))
    work = []
    for count in (100, 800):
        definitions = {f"d{i}": {"properties": {"id": {"const": i}}} for i in range(count)}
        members = {name: {"$ref": f"#/$defs/{name}"} for name in definitions} | {"last": {"pattern": "(?=a)"}}
        text = json.dumps({"properties": members, "$defs": definitions})
        compiled.clear()
        with pytest.raises(puna.RequestError, match="#/properties/last"):
            schema.Schema(text, "the schema", lenient=False, outline=False)
        work.append(sum(compiled) / len(text))
    assert work[1] < 1.5 * work[0]
