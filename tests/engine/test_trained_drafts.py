"""Drafts that are trained for one model: Gemma 4's assistant, EAGLE-3 and DFlash."""

from itertools import product

import gguf
import numpy as np
import pytest
import torch
from support import relative_error, trained_drafts
from support.edits import loaded_with
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.sweeps import sweep
from support.tiny import tiny
from support.trained_drafts import ALL, BLOCK, MASK, TARGET_LAYERS

import puna

devices = pytest.mark.parametrize("device", sweep(["cpu", "reference"], every=2))


def drafted(draft, device, length, path=None, **settings):
    """After a prompt in two chunks and a few tokens of reply: the text, a greedy draft, and the logits of its steps."""
    stepper = Stepper(draft.target.gguf, path or draft.gguf, device=device, **settings)
    stepper.runner.step_tokens = 70
    stepper.submit(ids(100), temperature=0)
    stepper.step(5)
    (job,) = stepper.scheduler.running
    runner = stepper.scheduler._speculator._drafter._runner
    run = runner.run
    seen = []
    runner.run = lambda runs: seen.extend(run(runs).values[: len(runs[0].outputs)].copy())
    return job.tokens, stepper.draft(job, length), np.array(seen)


def layer_inputs(model, tokens, layers):
    """transformers gives the last layer's output only after the norm."""
    kept = []
    hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0]))
    states = [*model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], *kept]
    hook.remove()
    return torch.cat([states[layer] for layer in layers], -1)


@devices
@torch.no_grad()
def test_the_assistant_is_as_in_transformers(device):
    draft = trained_drafts.assistant()
    tokens, guesses, logits = drafted(draft, device, 3)
    body = draft.target.model.model
    output = body(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
    shared = dict(output.shared_kv_states)
    shared["sliding_attention"] = [x[:, :, -body.config.sliding_window :] for x in shared["sliding_attention"]]
    state = output.last_hidden_state[:, -1:]
    for token, guess, actual in zip([tokens[-1], *guesses[:-1]], guesses, logits, strict=True):
        both = torch.cat([body.embed_tokens(torch.tensor([[token]])), state], -1)
        step = draft.module(inputs_embeds=both, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared)
        assert relative_error(actual, step.logits[0, 0].numpy()) < 1e-3 and guess == actual.argmax()
        state = step.last_hidden_state
    assert len(guesses) == 3


@devices
@pytest.mark.parametrize("name", ["dflash", "dflash-window"])
@torch.no_grad()
def test_dflash_is_as_in_transformers(name, device):
    draft = ALL[name]()
    tokens, guesses, logits = drafted(draft, device, 7)
    model = draft.target.model
    block = model.model.embed_tokens(torch.tensor([[tokens[-1]] + [MASK] * (BLOCK - 1)]))
    distances = torch.arange(len(tokens) - 1, len(tokens) - 1 + BLOCK)[:, None] - torch.arange(len(tokens) - 1 + BLOCK)
    near = torch.where(distances <= draft.module.config.sliding_window, 0, -torch.inf)[None, None]
    masks = {"full_attention": None, "sliding_attention": near}
    states = draft.module(block, layer_inputs(model, tokens[:-1], TARGET_LAYERS[1:]), masks).last_hidden_state
    assert relative_error(logits, model.lm_head(states[0, 1:]).numpy()) < 1e-3
    assert guesses == logits.argmax(1).tolist()


@devices
@pytest.mark.parametrize("name", ["eagle3", "eagle3-newer"])
@torch.no_grad()
def test_eagle3_is_as_transformers_layers(name, device):
    draft = ALL[name]()
    tokens, guesses, logits = drafted(draft, device, 3)
    model = draft.target.model
    eagle = draft.module
    states = eagle.fc(eagle.input_norm(layer_inputs(model, tokens[:-1], TARGET_LAYERS)[0]))
    for i, actual in enumerate(logits):
        own, expected = eagle(model.model.embed_tokens(torch.tensor(tokens[1:] + guesses[:i])), states)
        assert relative_error(actual[eagle.ids], expected[-1].numpy()) < 1e-3
        assert guesses[i] == eagle.ids[expected[-1].argmax()] and (actual > -1e20).sum() == len(eagle.ids)
        states = torch.cat([states, own[-1:]])
    assert len(guesses) == 3


def test_dflash_applies_the_scales_that_its_file_states(tmp_path):
    draft = trained_drafts.dflash()
    plain = drafted(draft, "cpu", 1)[2]

    def logits(**settings):
        puna.edit(draft.gguf, tmp_path / "edited.gguf", set={f"dflash.{key}": x for key, x in settings.items()})
        return drafted(draft, "cpu", 1, tmp_path / "edited.gguf")[2]

    assert relative_error(logits(logit_scale=3.0, final_logit_softcapping=2.0), 2 * np.tanh(1.5 * plain)) < 1e-5
    assert relative_error(logits(**{"attention.scale": 32**-0.5, "embedding_scale": 1.0}), plain) < 1e-5
    assert min(relative_error(logits(**{key: 4.0}), plain) for key in ("attention.scale", "embedding_scale")) > 0.1


def with_integer_vocabulary(source, out, shift=0):
    """llama.cpp's converter writes `d2t` as 64-bit integers."""
    file = puna.gguf.read(source)
    writer = gguf.GGUFWriter(out, "eagle3")
    for key, value in file.metadata.items():
        if key.startswith("eagle3."):
            plain = np.asarray(value).tolist()
            writer.add_key_value(key, plain, gguf.GGUFValueType.get_type(plain))
    for name, tensor in file.tensors.items():
        values = tensor.format.decode(tensor.data).reshape(tensor.shape)
        writer.add_tensor(name, values.astype(np.int64) + shift if name == "d2t" else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def test_eagle3s_vocabulary_may_be_integers_and_is_checked(tmp_path):
    draft = trained_drafts.eagle3()
    theirs = with_integer_vocabulary(draft.gguf, tmp_path / "theirs.gguf")
    np.testing.assert_array_equal(drafted(draft, "cpu", 2, theirs)[2], drafted(draft, "cpu", 2)[2])
    for shift in (-500, 500):
        damaged = with_integer_vocabulary(draft.gguf, tmp_path / f"{shift}.gguf", shift)
        with pytest.raises(puna.ModelFileError, match="tokens that the model lacks"):
            puna.fit(draft.target.gguf, draft=damaged)


@pytest.mark.parametrize("name", sweep(list(ALL), every=4))
def test_a_draft_changes_no_bit(name):
    draft = ALL[name]()
    plain = Stepper(draft.target.gguf)
    busy = Stepper(draft.target.gguf, draft.gguf, room=2)
    prompts = [ids(length, seed=length) for length in (1, 20, 140, 200, 224)]
    options = {"max_tokens": 30, "n": 2}
    expected = [bits(plain.generate(prompt, **options)) for prompt in prompts]
    drafter = busy.scheduler._speculator._drafter
    drafts = []
    next_tokens = drafter._next
    drafter._next = lambda some: drafts.append(next_tokens(some)) or drafts[-1]
    for _ in ("read", "from the cache"):
        calls = [busy.submit(prompt, **options) for prompt in prompts]
        busy.finish()
        assert [bits(call.reply) for call in calls] == expected
    assert any(drafts)
    assert_no_leak(drafter._runner.kv_cache)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["assistant", "dflash"])
def test_a_quantized_cache_gives_nearly_the_same_drafts(name):
    draft = ALL[name]()
    tokens, _, exact = drafted(draft, "cpu", 1)
    same_tokens, _, rounded = drafted(draft, "cpu", 1, kv_type="q8_0")
    assert tokens == same_tokens and 0 < relative_error(rounded, exact) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["assistant", "eagle3", "dflash"])
def test_it_runs_only_beside_its_own_model(name):
    draft = ALL[name]()
    with pytest.raises(puna.UnsupportedError, match="only drafts for another"):
        puna.load(draft.gguf)
    for other in ("llama", "t5", "bert"):
        with pytest.raises(puna.PunaError):
            puna.fit(tiny(other).gguf, draft=draft.gguf)


@pytest.mark.parametrize("name", ["assistant", "eagle3", "dflash"])
def test_a_checkpoints_folder_is_a_draft(name):
    draft = ALL[name]()
    alone = puna.fit(draft.target.gguf)
    with puna.load(draft.target.gguf, draft=draft.folder) as model:
        assert model.plan.weights > alone.weights
        assert (model.plan.cache == alone.cache) == (name == "assistant")
        assert model.generate(ids(5), max_tokens=9, ignore_eos=True).finish_reason == "length"


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_a_damaged_setting_is_refused_or_changes_no_reply(name):
    draft = ALL[name]()
    path = draft.target.gguf
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with puna.load(path, device="reference") as model:
        expected = model.generate(ids(5), **options).tokens
    metadata = puna.gguf.read(draft.gguf).metadata
    keys = [key for key in metadata if not key.startswith(("general.", "tokenizer.")) or "mask" in key]
    refused = 0
    for key, value in product(keys, [None, 0, 1, 3, 2**31, "text", np.array([1, 99])]):
        try:
            with loaded_with(path, {key: value}, edited=draft.gguf, draft=draft.gguf, device="reference") as model:
                assert model.generate(ids(5), **options).tokens == expected, (key, value)
        except (puna.ModelFileError, puna.UnsupportedError):
            refused += 1
    assert refused > 2 * len(keys)
