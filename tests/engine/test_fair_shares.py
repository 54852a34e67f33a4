"""No request holds up another: places, the KV cache and each step are shared, and long work is done in slices."""

import threading
from itertools import pairwise

import pytest
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.tiny import long
from support.vision_models import VARIANTS, vision_model

from puna.engine import costs, long_tasks, priorities, scheduler
from puna.engine.batching import LONE_BUDGET, SHARED_BUDGET
from puna.engine.jobs.saved_states import Restoring, Saving
from puna.engine.jobs.scoring import Scoring
from puna.engine.messages import Restore, Score, TokenizedPrompt
from puna.graph.step import MAX_RUNS
from puna.state import saved

HOGS = {
    "n=64": lambda engine: [engine.submit(ids(20), n=64, max_tokens=30)],
    "n=128": lambda engine: [engine.submit(ids(20), n=128, max_tokens=30)],
    "n=128 uncached": lambda engine: [engine.submit(ids(20), n=128, max_tokens=30, cache=False)],
    "200 prompts": lambda engine: [engine.submit(ids(20, seed=9 + i), max_tokens=30, group=1) for i in range(200)],
}


def alone(name, prompt, **options):
    return bits(Stepper(long(name).gguf).generate(prompt, **options))


def assert_streams(engine, call, steps):
    """It gets a token in every step."""
    for _ in range(steps):
        before = len(call.events)
        engine.step()
        assert len(call.events) > before


@pytest.mark.parametrize("hog", HOGS)
@pytest.mark.parametrize(("name", "room"), [("llama", None), ("llama", 1), ("qwen3next", 20)])
def test_a_request_with_many_choices_holds_up_neither_streams_nor_newcomers(hog, name, room):
    engine = Stepper(long(name).gguf, room=room)
    stream = engine.submit(ids(5, seed=1), max_tokens=60)
    engine.step()
    calls = HOGS[hog](engine)
    assert_streams(engine, stream, 15)
    newcomer = engine.submit(ids(30, seed=2))
    assert_streams(engine, newcomer, 12)
    assert len(stream.events) == 28
    engine.finish()
    assert max(map(len, engine.steps)) <= MAX_RUNS
    assert bits(newcomer.reply) == alone(name, ids(30, seed=2))
    assert bits(calls[0].reply)[0] == alone(name, ids(20, seed=9 * (len(calls) > 1)), max_tokens=30)[0]
    assert_no_leak(engine.kv_cache)


def test_two_requests_with_many_choices_halve_the_places_and_lose_no_work():
    engine = Stepper(long("llama").gguf)
    first = engine.submit(ids(20), n=64, max_tokens=40)
    engine.step(5)
    second = engine.submit(ids(20, seed=1), n=64, max_tokens=40)
    engine.step(5)
    before = [len(call.events) for call in (first, second)]
    engine.step(10)
    assert [len(call.events) - count for call, count in zip((first, second), before)] == [320, 320]
    engine.finish()
    assert engine.tokens_read <= 2 * (20 + 64 * 40)


def test_a_prompt_that_fills_the_kv_cache_gives_way_a_page_at_a_time():
    engine = Stepper(long("llama").gguf, room=1, context=1024)
    big = engine.submit(ids(1000), max_tokens=20)
    engine.step(4)
    newcomer = engine.submit(ids(30, seed=2))
    assert_streams(engine, newcomer, 12)
    engine.finish()
    assert engine.tokens_read <= 1020 + 42 + 64
    assert bits(big.reply) == alone("llama", ids(1000), max_tokens=20)


def test_a_prompt_that_does_not_fit_is_passed_by_others_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(priorities, "PATIENCE", 30)
    monkeypatch.setattr(scheduler, "PATIENCE", 30)
    engine = Stepper(long("llama").gguf, room=1, context=1024)
    engine.submit(ids(5, seed=1))
    big = engine.submit(ids(1000))
    for i in range(10):
        assert_streams(engine, engine.submit(ids(5, seed=2 + i)), 2)
    assert not big.events
    for i in range(20):
        engine.submit(ids(5, seed=20 + i))
        engine.step(2)
    assert big.events


@pytest.fixture
def costly(monkeypatch):
    """An engine whose tiny model has the budgets of a real one."""
    monkeypatch.setattr(costs, "_LEAST_UNIT", 1)
    return Stepper(long("llama").gguf)


def keys_seen(runs):
    return sum((run.end - run.start) * run.end for run in runs)


@pytest.mark.parametrize("with_stream", [False, True])
def test_chunks_get_shorter_deep_in_a_prompt(costly, with_stream):
    if with_stream:
        costly.submit(ids(5, seed=1), max_tokens=1000)
        costly.step()
    big = costly.submit(ids(2000), max_tokens=1)
    while not big.events:
        costly.step()
    chunks = [run for runs in costly.steps for run in runs if len(run.tokens) >= 2000]
    budget = SHARED_BUDGET if with_stream else LONE_BUDGET
    spent = [costly.scheduler.costs.prefill(run.start, run.end - run.start) for run in chunks]
    assert 0.7 * budget < min(spent[2:-1]) <= max(spent) <= 1.01 * budget
    assert chunks[-2].end - chunks[-2].start < (chunks[0].end - chunks[0].start) / 2


@pytest.mark.parametrize("options", [{}, {"stop": [f"{i}" * 1000 for i in range(256)]}], ids=["deep", "stops"])
def test_costly_choices_take_turns_beside_a_stream(costly, options):
    hog = costly.submit(ids(20 if options else 1500), n=64, max_tokens=100, **options)
    while len(hog.events) < 64:
        costly.step()
    stream = costly.submit(ids(5, seed=1), max_tokens=100)
    hog.events.clear()
    assert_streams(costly, stream, 40)
    assert max(map(len, costly.steps[-20:])) < 32
    assert {piece.choice for piece in hog.events} == set(range(64))


def test_a_short_prompt_passes_long_ones_even_if_it_shares_the_start_of_one():
    engine = Stepper(long("llama").gguf)
    for seed, length in enumerate([1900, 1800, 2000]):
        engine.submit(ids(length, seed=seed))
    call = engine.submit(ids(2000, seed=2)[:64] + [7] * 10)
    engine.step(2)
    assert call.events and len(engine.scheduler.running) == 4


def test_scoring_keeps_to_its_readers_pace():
    engine = Stepper(long("llama").gguf)
    call = engine.add(lambda handle: Scoring(handle, Score(TokenizedPrompt(ids(2000)))))
    call.handle.rows_taken = 0
    engine.step(6)
    assert len(call.events) == 2
    call.handle.rows_taken = 1
    engine.step(3)
    assert len(call.events) == 3


@pytest.mark.parametrize("name", VARIANTS)
def test_an_image_is_encoded_in_slices_with_the_same_bits(name, monkeypatch):
    model = vision_model(name)
    options = {"images": model.images[:1], "max_tokens": 3}
    engine = Stepper(model.gguf, projector=model.projector, threads=2)
    wanted = bits(engine.generate("What is it?", salt="other", **options))
    monkeypatch.setattr(long_tasks, "_ROWS_IN_A_SLICE", 8)
    engine.take_single_slices()
    stream = engine.submit(ids(5, seed=1), max_tokens=100)
    engine.step()
    call = engine.submit("What is it?", **options)
    assert_streams(engine, stream, 4)
    assert not call.events
    stream.handle.cancelled = True
    engine.finish()
    assert bits(call.reply) == wanted


def test_a_cancelled_image_ends_its_thread_and_can_be_encoded_again():
    model = vision_model(next(iter(VARIANTS)))
    engine = Stepper(model.gguf, projector=model.projector)
    wanted = bits(engine.generate(model.prompt, images=model.images, salt="other"))
    engine.take_single_slices()
    call = engine.submit(model.prompt, images=model.images)
    engine.step(5)
    (thread,) = [thread for thread in threading.enumerate() if thread.name == "puna task"]
    call.handle.cancelled = True
    engine.step()
    thread.join(60)
    assert engine.scheduler.idle and not thread.is_alive()
    assert bits(engine.generate(model.prompt, images=model.images)) == wanted


def test_a_stream_and_a_newcomer_run_while_the_encoder_is_paused_in_a_long_text():
    engine = Stepper(long("t5").gguf)
    engine.scheduler.executor.spare().result()
    engine.take_single_slices()
    stream = engine.submit(ids(5, seed=1), max_tokens=20)
    engine.step(2)
    big = engine.submit(ids(1500))
    assert_streams(engine, stream, 3)
    newcomer = engine.submit(ids(9, seed=2))
    engine.step(2)
    assert newcomer.events and engine.scheduler.executor._paused
    engine.finish()
    assert bits(big.reply) == alone("t5", ids(1500))
    assert bits(newcomer.reply) == alone("t5", ids(9, seed=2))
    assert bits(stream.reply) == alone("t5", ids(5, seed=1), max_tokens=20)
    assert_no_leak(engine.kv_cache)


def test_many_texts_to_encode_take_turns_with_other_requests():
    engine = Stepper(long("t5").gguf)
    stream = engine.submit(ids(5, seed=1), max_tokens=100)
    engine.step(2)
    for seed in range(100):
        engine.submit(ids(300, seed=seed + 2), group=1)
    counts = []
    for _ in range(10):
        engine.step(2)
        counts.append(len(stream.events))
    assert all(before < after for before, after in pairwise(counts))
    newcomer = engine.submit(ids(300, seed=200))
    engine.step(6)
    assert newcomer.events


def test_a_state_is_saved_and_restored_a_page_at_a_time():
    engine = Stepper(long("llama").gguf)
    wanted = bits(engine.generate(ids(1000)))
    engine.take_single_slices()
    saving = engine.add(lambda handle: Saving(handle, TokenizedPrompt(ids(1000))))
    assert_streams(engine, engine.submit(ids(5, seed=1)), 12)
    assert not saving.events
    engine.finish()
    assert_no_leak(engine.kv_cache)
    state = saved.SavedState("state", saving.events[0].arrays, saved.VERSION)
    restoring = engine.add(lambda handle: Restoring(handle, Restore(state)))
    assert_streams(engine, engine.submit(ids(5, seed=1)), 12)
    assert not restoring.events
    engine.finish()
    reply = engine.generate(ids(1000))
    assert (bits(reply), reply.usage.cached_tokens) == (wanted, 999)


def test_a_stream_goes_on_while_a_program_is_compiled():
    engine = Stepper(long("llama").gguf)

    def reading(handle):
        return Scoring(handle, Score(TokenizedPrompt(ids(9))), (engine.runner.model.unfused.stacks[0].final,))

    with engine.runner.backend.compiler_lock:
        call = engine.add(reading)
        assert_streams(engine, engine.submit(ids(5, seed=1)), 12)
        assert not call.events
    engine.finish()
    assert len(call.events[0].values) == 9
