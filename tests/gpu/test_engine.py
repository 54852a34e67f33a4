"""Whole models on WebGPU. benchmarks/gpu.py has every family, and every family in every format."""

import subprocess
import sys

import numpy as np
import pytest
from support import relative_error, trained_drafts
from support.adapters import adapted, output
from support.gpus import web
from support.outputs import puna_output
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.tiny import long, tiny
from support.vision_models import vision_model

import puna
from puna.backends.gpu import state
from puna.backends.gpu.matmul import MAX_GEMV_ROWS
from puna.store import ModelSource

OPTIONS = {"max_tokens": 12, "logit_bias": dict.fromkeys([20, 21], 30), "frequency_penalty": 0.1, "temperature": 0.5}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("webgpu")]


@pytest.fixture
def webgpu():
    return web()


@pytest.mark.parametrize("name", ["t5", "deepseek2", "qwen3next"])
def test_each_kind_of_state_agrees_with_the_oracle(name):
    model = tiny(name)
    assert relative_error(puna_output(model, puna.load(model.gguf, device="webgpu")), model.expected) < 1e-3


def test_images():
    model = vision_model("smolvlm")
    with puna.load(model.gguf, device="webgpu") as loaded:
        ours = loaded.logits(model.prompt, images=model.images)
    assert relative_error(ours[-len(model.expected) :], model.expected) < 1e-3


def test_an_adapter_of_experts():
    adapter = adapted(tiny("mixtral"), target_modules=["w1", "w2", "w3", "gate"])
    assert relative_error(output(adapter.base, adapters=adapter.gguf, device="webgpu"), adapter.expected) < 1e-3


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_trained_draft_guesses_as_on_the_cpu(name):
    draft = trained_drafts.ALL[name]()
    guesses = []
    for device in ("cpu", "webgpu"):
        engine = Stepper(draft.target.gguf, draft.gguf, device=device)
        engine.submit(ids(70), temperature=0)
        engine.step(2)
        guesses.append(engine.draft(engine.scheduler.running[0], 3))
    assert guesses[0] == guesses[1] and len(guesses[0]) == 3


def test_an_assistant_is_left_out(caplog):
    draft = trained_drafts.assistant()
    plan = puna.fit(ModelSource(path=draft.target.gguf, draft=draft.gguf), device="webgpu")
    assert plan.left_out == ("draft",) and "only on the CPU" in caplog.text


def in_small_steps(name, **settings):
    """Such steps give the same bits, however they are made up."""
    engine = Stepper(long(name).gguf, device="webgpu", **settings)
    engine.runner.step_tokens = MAX_GEMV_ROWS
    if speculator := engine.scheduler._speculator:
        speculator._room = MAX_GEMV_ROWS
    return engine


@pytest.mark.parametrize("name", ["gemma2", "granitehybrid"])
def test_alone_is_as_batched_drafted_and_cached_and_as_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(state, "_FIRST_BYTES", 0)  # so that the cache has to grow
    plain = in_small_steps(name)
    busy = in_small_steps(name, speculate=True)
    cpu = Stepper(long(name).gguf)
    prompts = [ids(3), ids(70, seed=1), ids(70, seed=1)[:66] + ids(9)]
    expected = [plain.generate(prompt, cache=False, **OPTIONS) for prompt in prompts]
    calls = [busy.submit(prompt, **OPTIONS) for prompt in prompts]
    busy.finish()
    assert busy.tokens_drafted and [bits(call.reply) for call in calls] == list(map(bits, expected))
    again = busy.generate(prompts[1], **OPTIONS)
    assert again.usage.cached_tokens > 60 and bits(again) == bits(expected[1])
    assert [cpu.generate(prompt, **OPTIONS).tokens for prompt in prompts] == [reply.tokens for reply in expected]
    assert_no_leak(busy.kv_cache)
    assert not any(pool.memory[:8].any() for pool in busy.kv_cache.pools)  # all was on the device


def test_a_draft_model_and_a_grammar():
    path = long("gemma2").gguf
    options = {"max_tokens": 12, "temperature": 0, "grammar": "root ::= [a-m ]+"}
    with puna.load(path, device="webgpu", draft=path) as ours, puna.load(path, speculate=False) as cpu:
        assert ours.generate(ids(5), **options).tokens == cpu.generate(ids(5), **options).tokens
    assert Stepper(path, draft=path, device="webgpu").generate(ids(5), temperature=0).usage.drafted_tokens


@pytest.mark.parametrize(("name", "kv_type"), [("granitehybrid", "f16"), ("gemma2", "q4_0")])
@pytest.mark.parametrize("devices", [("cpu", "webgpu"), ("webgpu", "cpu")], ids=" to ".join)
def test_a_saved_state_moves_between_devices(name, kv_type, devices, tmp_path):
    def likeliest(model):
        reply = model.generate(ids(70), max_tokens=1, temperature=0, logprobs=5)
        return reply.usage.cached_tokens, list(reply.choices[0].logprobs[0].top.values())

    saving, restoring = (puna.load(long(name).gguf, kv_type=kv_type, device=device) for device in devices)
    with saving, restoring:
        held = saving.save_state(tmp_path / "state", ids(70)).prompt_tokens
        restoring.load_state(tmp_path / "state")
        (cached, actual) = likeliest(restoring)
        (_, expected) = likeliest(saving)
    assert cached == held >= 69
    np.testing.assert_allclose(actual, expected, atol=1e-2 if kv_type == "q4_0" else 1e-3)


REFUSED = """
import resource, psutil, pytest, puna
from puna.backends.gpu import webgpu

(device,) = webgpu.devices()
device.shares_memory = False
device.free(device.allocate(4))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (600 << 20), resource.RLIM_INFINITY))
assert 256 << 20 <= (free := device.free_memory()) <= 512 << 20 and device.free_memory() == free
assert device.free_memory(enough=100 << 20) == 128 << 20
with pytest.raises(puna.ResourceError, match="has run out of memory, and lacks another 100 MiB"):
    taken = [device.allocate(100 << 20) for _ in range(7)]
"""


def test_a_card_with_its_own_memory_is_asked_until_it_refuses(webgpu):
    """The refusal is the driver's own, since wgpu does not report it as its interface suggests."""
    if not webgpu.imitated or sys.platform != "linux":
        pytest.skip("only the memory of a driver on the processor can be limited")
    done = subprocess.run([sys.executable, "-c", REFUSED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.real
def test_smollm2():
    """Many tokens are multiplied as floats. A few are rounded to 8 bits, as they are on the CPU."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct:q8_0"
    text = "The capital of France is Paris. " * 2 + "The capital of"
    logits = {}
    for device in ("reference", "cpu", "webgpu"):
        with puna.load(name, device=device, context=128, speculate=False) as model:
            logits[device] = model.logits(text)
            if device == "webgpu":
                few = model.logits(model.tokenize(text)[:4])
                written = model.generate(text, max_tokens=3, temperature=0).text
    right = logits["reference"]
    assert len(right) > MAX_GEMV_ROWS and relative_error(logits["webgpu"], right) < 1e-3
    assert relative_error(few, right[:4]) < 2 * relative_error(logits["cpu"][:4], right[:4])
    assert written == " France is Paris"
