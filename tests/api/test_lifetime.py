"""Loading, sharing, cancelling and closing."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from support.stepping import bits, ids
from support.tiny import long, tiny

import puna

OPTIONS = {"max_tokens": 30, "seed": 1, "logprobs": 1, "ignore_eos": True}


@pytest.mark.parametrize(
    "settings",
    [
        *({"threads": 0}, {"threads": "2"}, {"context": -1}, {"memory": 1.5}, {"device": "abacus"}),
        *({"kv_type": "q3"}, {"kv_type": "q8_0"}, {"speculate": "no"}, {"chat_template": 5}, {"draft": 5}),
    ],
)
def test_bad_settings(settings):
    with pytest.raises(puna.PunaError):
        puna.load(tiny("llama").gguf, **settings)


@pytest.mark.parametrize(
    ("draft", "speculate", "message"),
    [("gemma2", True, "vocabulary"), ("t5", True, "decoders"), ("llama", False, "off")],
)
def test_a_draft_model_must_suit(draft, speculate, message):
    with pytest.raises(puna.PunaError, match=message):
        puna.load(tiny("llama").gguf, draft=tiny(draft).gguf, speculate=speculate)


def test_threads_and_asyncio_share_a_model():
    prompts = [f"Why is the sky blue {i} times? " * (1 + i) for i in range(9)]
    with puna.load(long("qwen3next").gguf) as model, ThreadPoolExecutor(9) as pool:

        async def together():
            calls = (call(prompt, **OPTIONS) for call in (model.agenerate, model.achat) for prompt in prompts)
            return await asyncio.gather(*calls)

        pairs = [(call, prompt) for call in (model.generate, model.chat) for prompt in prompts]
        threaded = [pool.submit(call, prompt, **OPTIONS) for call, prompt in pairs]
        replies = asyncio.run(together()) + [future.result() for future in threaded]
        assert [bits(x) for x in replies] == 2 * [bits(call(prompt, cache=False, **OPTIONS)) for call, prompt in pairs]


def dropping(model):
    next(model.stream(ids(5), ignore_eos=True))


def cancelling(model):
    async def cancel():
        task = asyncio.create_task(model.agenerate(ids(5), ignore_eos=True))
        while not model._runtime.engine._scheduler.running:
            await asyncio.sleep(0.001)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(cancel())


def leaving(model):
    async def leave():
        async for _ in model.astream(ids(5), ignore_eos=True):
            break

    asyncio.run(leave())


@pytest.mark.parametrize("abandon", [dropping, cancelling, leaving])
def test_an_abandoned_call_runs_no_further_step(abandon):
    with puna.load(long("llama").gguf, speculate=False) as model:
        runner = model._runtime.engine._scheduler.runner
        permits = threading.Semaphore()
        lengths = []
        run = runner.run

        def held_run(runs):
            assert permits.acquire(timeout=60)
            lengths.extend(each.end for each in runs)
            return run(runs)

        runner.run = held_run
        abandon(model)
        permits.release(10_000)
        model.generate([7], max_tokens=3, ignore_eos=True)
        assert lengths in ([5, 1, 2, 3], [5, 6, 1, 2, 3])


@pytest.mark.parametrize("closes", [True, False])
def test_closing_or_dropping_frees_threads_process_and_memory(closes):
    path = tiny("qwen3next").gguf
    process = psutil.Process()
    gc.collect()
    threads = set(threading.enumerate())
    children = set(process.children())
    gc.disable()  # nothing may wait for the collector
    try:
        model = puna.load(path, threads=3, draft=path)
        model.chat("Hello", n=2, **OPTIONS)
        runner = model._runtime.engine._scheduler.runner
        held = [
            weakref.ref(x)
            for x in (
                runner.kv_cache.page_pools[0].memory,
                runner.programs["decoder"],
                runner.model.graphs[0].tensors[0],
            )
        ]
        started = set(threading.enumerate()) - threads
        assert len(started) == 3 and set(process.children()) - children
        del runner
        if closes:
            model.close()
        else:
            del model
        for thread in started:
            thread.join(10)
        assert [x for x in held if x() is not None] == [] and not any(thread.is_alive() for thread in started)
        assert set(process.children()) <= children
    finally:
        gc.enable()


def test_a_stream_keeps_its_model_alive():
    assert len(list(puna.load(tiny("llama").gguf, speculate=False).stream(ids(5), **OPTIONS))) == 30


def test_a_closed_model_refuses_every_call(tmp_path):
    model = puna.load(long("llama").gguf)
    children = set(psutil.Process().children())
    running = model.stream(ids(5), n=128, ignore_eos=True)
    next(running)
    model.close()
    model.close()
    for call in (
        lambda: list(running),
        lambda: model.generate("a"),
        lambda: model.chat("a"),
        lambda: asyncio.run(model.achat("a")),
        lambda: model.save_state(tmp_path / "state", "a"),
        lambda: model.load_state(tmp_path / "state"),
    ):
        with pytest.raises(puna.RequestError, match="closed"):
            call()
    assert set(psutil.Process().children()) <= children
