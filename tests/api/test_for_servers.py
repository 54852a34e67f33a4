"""What a server needs to know of a reply, and to ask of one."""

import asyncio

import pytest
from support.tiny import tiny

import puna

TEXT = "The quick brown fox jumps over the lazy dog"


@pytest.fixture(scope="module")
def model():
    with puna.load(tiny("llama").gguf) as model:
        yield model


def test_a_reply_tells_its_prompt_its_stop_text_and_its_times(model):
    first, *rest = model.chat("Hi", regex="red green", stop=["x", "gr"], logprobs=0, stream=True)
    assert first.prompt == model.chat_tokens("Hi") and not any(piece.prompt for piece in rest)
    assert rest[-1].stop_text == "gr"
    assert rest[-1].usage.prompt_seconds > 0 and rest[-1].usage.completion_seconds > 0


def test_a_call_may_have_a_smaller_context(model):
    reply = model.generate([5] * 10, max_context=14, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (5, "length")
    with pytest.raises(puna.ContextError, match=r"10 tokens.* 9"):
        model.generate([5] * 10, max_context=9)


def test_a_prompt_that_is_read_again_is_still_kept(model):
    cached = [model.generate(TEXT, max_tokens=1, reuse=reuse).usage.cached_tokens for reuse in (False, True, False)]
    assert cached == [0, len(model.tokenize(TEXT, add_special=True)) - 1, 0]


def test_scores_agree_with_those_of_a_reply(model):
    reply = model.generate([5, 6], max_tokens=6, logprobs=3, ignore_eos=True)
    scores = model.score([5, 6, *reply.tokens], logprobs=3)
    assert scores == asyncio.run(model.ascore([5, 6, *reply.tokens], logprobs=3))
    for ours, theirs in zip(scores[1:], reply.logprobs, strict=True):
        assert (ours.token, list(ours.top)) == (theirs.token, list(theirs.top))
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_an_interval_loses_no_piece(model):
    async def tokens():
        return [t async for piece in model.astream(TEXT, interval=60, seed=1, max_tokens=9) for t in piece.tokens]

    assert asyncio.run(tokens()) == model.generate(TEXT, seed=1, max_tokens=9).tokens
