"""What the prefix cache shares between requests, and so could tell one about another."""

import random

import pytest
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.tiny import long

import puna
from puna.cluster import routing
from puna.engine.messages import Generate, TokenizedPrompt
from puna.options.generation import Options
from puna.state.kv_cache import SHARED_BLOCK


def cached(engine, prompt, **options):
    return engine.generate(prompt, max_tokens=1, **options).usage.cached_tokens


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3next"])
@pytest.mark.parametrize("running", [False, True], ids=["cached", "in prefill"])
def test_a_partly_right_guess_looks_like_a_wrong_one(name, running):
    secret = ids(700)
    seen = set()
    for right in (0, 1, 2, 7, 15):
        engine = Stepper(long(name).gguf)
        engine.runner.step_tokens = 37  # so that chunks end within blocks
        victim = engine.submit(secret)
        engine.step(1 if running else 40)
        guess = engine.submit(secret[: 64 + right] + [200] * (20 - right), max_tokens=1)
        steps = 0
        while not guess.events:
            engine.step()
            steps += 1
        assert bool(victim.events) != running
        seen.add((guess.reply.usage.cached_tokens, steps))
    assert len(seen) == 1


def test_a_guesser_learns_nothing_from_prompts_of_its_own_that_end_in_the_block():
    def answers(secret):
        engine = Stepper(long("llama").gguf)
        chance = random.Random(1)
        cached(engine, ids(32) + secret + ids(40))
        guesses = (ids(32) + chance.choices([7, 8], k=chance.randint(1, 5)) for _ in range(60))
        return [cached(engine, guess) for guess in guesses]

    assert answers([7, 8, 7, 8, 7]) == answers([8, 8, 8, 7, 7]) == answers([9] * 5)


def test_a_cancelled_prefill_is_shared_in_blocks():
    engine = Stepper(long("llama").gguf)
    engine.runner.step_tokens = 37
    call = engine.submit(ids(100))
    engine.step()
    call.handle.cancelled = True
    assert cached(engine, ids(100)[:40]) == 2 * SHARED_BLOCK


def test_messages_prompts_and_replies_are_shared_to_their_ends():
    engine = Stepper(long("llama").gguf)
    end = min(engine.prompts.tokenizer.end_tokens)
    prompt = [*ids(20), end, *ids(20, seed=1)]
    reply = engine.generate(prompt, max_tokens=4).tokens
    assert cached(engine, prompt[:25] + [200] * 5) == 21
    assert cached(engine, prompt) == 40
    assert cached(engine, prompt + reply[:1] + [200] * 5) == 41
    assert cached(engine, prompt + reply + [200] * 5) == 44
    assert_no_leak(engine.kv_cache)
    assert not engine.kv_cache._ends


@pytest.mark.parametrize("name", ["llama", "qwen3next", "t5"])
def test_salts_keep_caches_apart(name):
    engine = Stepper(long(name).gguf)
    calls = [engine.submit(ids(100), salt=salt) for salt in ("", "a", "b", "a")]
    engine.finish()
    assert [call.reply.usage.cached_tokens > 0 for call in calls] == [False, False, False, True]
    assert [cached(engine, ids(100), salt=salt) > 0 for salt in ("", "b", "c")] == [True, True, False]
    assert all(bits(call.reply) == bits(calls[0].reply) for call in calls)


def test_salts_keep_a_draft_models_caches_apart():
    path = long("llama").gguf
    engine = Stepper(path, path)
    engine.generate(ids(100), salt="a")
    engine.generate(ids(100), salt="b")
    assert len(engine.scheduler._speculator._drafter._runner.kv_cache.tree.values) == 2


def test_the_salt_in_python(tmp_path):
    prompt = ids(100)
    with puna.load(long("llama").gguf, threads=1) as model:

        def found(**options):
            return model.generate(prompt, max_tokens=1, **options).usage.cached_tokens

        model.save_state(tmp_path / "state", prompt, cache_salt="a")
        model.load_state(tmp_path / "state", cache_salt="b")
        model.predict(prompt, start=99, cache=True, cache_salt="c")
        assert [found(cache_salt=salt) for salt in ("a", "b", "c", "d", None, "")] == [99, 99, 99, 0, 0, 99]
        replies = [model.chat("Hello there", max_tokens=1, cache_salt=salt) for salt in "xyx"]
        assert [reply.usage.cached_tokens > 0 for reply in replies] == [False, False, True]
        with pytest.raises(puna.RequestError, match="cache_salt"):
            found(cache_salt=7)


def test_routing_tells_neither_another_salts_prompt_nor_a_single_token():
    def key(prompt, salt):
        options = Options()
        return routing.key_of(Generate(TokenizedPrompt(prompt), options, True, tables=None, cache_salt=salt))

    replica = routing.Destination()
    replica.remember(key(ids(100), "a"))
    assert replica.held(key(ids(100), "b")) == 0
    held = [replica.held(key([*ids(100)[:length], 200], "a")) for length in (31, 32, 33, 47, 48)]
    assert [count - held[1] for count in held] == [-16, 0, 0, 0, 16]
