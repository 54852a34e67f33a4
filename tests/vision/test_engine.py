"""Images in the engine: no way of computing a reply changes its bits, and no image is encoded twice."""

from functools import cache

import pytest
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.sweeps import sweep
from support.vision_models import VARIANTS, picture, vision_model

import puna

pytestmark = pytest.mark.parametrize("name", sweep(VARIANTS, quick=["gemma3", "qwen3vl"]))
FEW_TOKENS = dict.fromkeys([20, 21], 30)  # so that the reply repeats itself, but not always


class Watched(Stepper):
    """Counts the views that it encodes."""

    views = 0

    def __init__(self, name, **settings):
        super().__init__(vision_model(name).gguf, projector=vision_model(name).projector, threads=1, **settings)
        encode = self.runner.encoder_runner.encode_next_view

        def counted(*arguments):
            self.views += 1
            return encode(*arguments)

        self.runner.encoder_runner.encode_next_view = counted


@cache
def plain(name):
    return Watched(name)


def alone(name, prompt, **options):
    return bits(plain(name).generate(prompt, cache=False, **options))


def test_threads_and_chunks(name):
    model = vision_model(name)
    results = set()
    for threads, chunk in [(1, 512), (3, 37), (2, 1)]:
        with puna.load(model.gguf, threads=threads) as loaded:
            loaded._runtime.engine._scheduler.runner.step_tokens = chunk
            results.add(loaded.logits(model.prompt, images=model.images).tobytes())
    assert len(results) == 1


def test_among_texts_and_other_images(name):
    model = vision_model(name)
    engine = Watched(name)
    others = [picture(40, 40, seed) for seed in (7, 8)]
    requests = [(model.prompt, model.images), (ids(300), None), (model.prompt, others), (ids(3), None)] * 2
    calls = [engine.submit(model.prompt, images=model.images, max_tokens=300)]
    # Images are prepared in another thread, so the texts could otherwise finish before any joined them.
    while not (engine.scheduler.idle or any(run.placeholders for runs in engine.steps for run in runs)):
        engine.step()
    calls += [engine.submit(prompt, images=images, max_tokens=300) for prompt, images in requests[1:]]
    engine.finish()
    assert any({bool(run.placeholders) for run in runs} == {True, False} for runs in engine.steps)
    assert [bits(call.reply) for call in calls] == [alone(name, p, images=x, max_tokens=300) for p, x in requests]
    assert_no_leak(engine.kv_cache)


def test_a_follow_up_reads_no_image_again_and_another_image_never_hits(name):
    model = vision_model(name)
    engine = Watched(name)
    first = engine.generate(model.prompt, images=model.images)
    views = engine.views
    text = engine.prompts.completion(model.prompt, model.images)
    engine.runner.encoder_runner._cache.clear()
    again = engine.generate(model.prompt, images=[image.copy() for image in model.images])
    assert (engine.views, again.usage.cached_tokens) == (views, len(text.tokens) - 1)
    assert bits(again) == bits(first)

    changed = [model.images[0], model.images[1].copy()]
    changed[1].putpixel((5, 5), (255, 0, 255))
    other = engine.generate(model.prompt, images=changed)
    second = next(placeholder for placeholder in text.placeholders if placeholder.item is not text.placeholders[0].item)
    assert other.usage.cached_tokens <= second.start
    assert bits(other) == alone(name, model.prompt, images=changed) != bits(first)


def test_an_image_after_other_text_is_not_encoded_again(name):
    model = vision_model(name)
    engine = Watched(name)
    engine.generate(model.prompt, images=model.images)
    views = engine.views
    reply = engine.generate(f"So {model.prompt}", images=model.images[::-1])
    assert engine.views == views
    assert bits(reply) == alone(name, f"So {model.prompt}", images=model.images[::-1])


def test_with_drafts(name):
    model = vision_model(name)
    engine = Watched(name, speculate=True)
    options = {"images": model.images, "max_tokens": 100, "logit_bias": FEW_TOKENS, "frequency_penalty": 0.1}
    reply = engine.generate(model.prompt, **options)
    assert reply.usage.drafted_tokens
    assert bits(reply) == alone(name, model.prompt, **options)


def test_when_memory_is_short_and_prompts_are_read_again(name):
    context, length = (2000, 1600) if name == "llama4" else (900, 700)  # most of its layers keep only one chunk
    model = vision_model(name)
    engine = Watched(name, context=context, room=1.1)
    prompts = [f"{i} {model.prompt}" for i in range(3)]
    options = {"images": model.images, "max_tokens": length}
    calls = [engine.submit(prompt, **options) for prompt in prompts]
    engine.finish()
    assert engine.tokens_read > sum(call.reply.usage.prompt_tokens + len(call.reply.tokens) for call in calls)
    assert [bits(call.reply) for call in calls] == [alone(name, prompt, **options) for prompt in prompts]


def test_a_saved_state_knows_its_images(name, tmp_path):
    model = vision_model(name)
    options = {"max_tokens": 4, "seed": 1, "logprobs": 2}
    messages = [{"role": "user", "content": "Why is the sky blue?", "images": model.images[:1]}]
    messages += [{"role": "assistant", "content": "Air scatters light."}]
    later = [*messages, {"role": "user", "content": "And the snow?"}]
    with puna.load(model.gguf) as first, puna.load(model.gguf) as second:
        saved = first.save_state(tmp_path / "state", messages)
        second.load_state(tmp_path / "state")
        reply = second.chat(later, **options)
        assert reply.usage.cached_tokens == saved.prompt_tokens
        assert (
            not second._runtime.engine._scheduler.runner.encoder_runner._compiled
        )  # the encoder was never even compiled
        assert bits(reply) == bits(first.chat(later, cache=False, **options))
