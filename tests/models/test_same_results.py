"""Every family gives the same bits however they are computed. tests/engine goes further for each kind of state."""

import numpy as np
import pytest
from support.stepping import Stepper, bits, ids
from support.tiny import FAMILIES, STATES, VARIANTS, tiny
from support.variants import diffusion

import puna

OTHERS = [name for name in FAMILIES if name not in STATES and name not in diffusion.VARIANTS]
OPTIONS = {"max_tokens": 30, "temperature": 0, "logit_bias": dict.fromkeys([20, 21], 30), "frequency_penalty": 0.1}


@pytest.mark.parametrize("name", [name for name in OTHERS if VARIANTS[name].output == "logits"])
def test_token_by_token_is_as_batched_drafted_and_cached(name):
    plain = Stepper(tiny(name).gguf, threads=1)
    busy = Stepper(tiny(name).gguf, threads=2, speculate=True)
    plain.runner.step_tokens = 1
    busy.runner.step_tokens = 47
    prompts = [ids(length, seed=length) for length in (3, 20, 140)]
    expected = [bits(plain.generate(prompt, cache=False, **OPTIONS)) for prompt in prompts]
    calls = [busy.submit(prompt, **OPTIONS) for prompt in prompts]
    busy.finish()
    assert busy.tokens_drafted and [bits(call.reply) for call in calls] == expected
    again = busy.generate(prompts[-1], **OPTIONS)
    assert again.usage.cached_tokens and bits(again) == expected[-1]


@pytest.mark.parametrize("name", [name for name in OTHERS if VARIANTS[name].output not in ("logits", "scores")])
def test_alone_is_as_batched(name):
    texts = ["the sky is blue " * count for count in (1, 9, 3)]
    with puna.load(tiny(name).gguf, threads=1) as one, puna.load(tiny(name).gguf, threads=3) as many:
        assert np.array_equal(many.embed(texts), np.vstack([one.embed(text) for text in texts]))
