"""Saved state."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support import relative_error
from support.edits import loaded_with
from support.stepping import assert_no_leak, bits, ids
from support.sweeps import sweep
from support.tiny import DECODERS, GENERATORS, long

import puna
from puna.graph.layout import Head
from puna.state import saved

OPTIONS = {"max_tokens": 5, "seed": 1, "logprobs": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@pytest.mark.parametrize(("length", "kv_type"), [(1, "f16"), (65, "q4_0"), (134, "f16"), (600, "q8_0")])
@pytest.mark.parametrize("name", GENERATORS)
def test_a_restored_prompt_is_not_read_again_and_gives_the_same_bits(name, length, kv_type, path):
    with puna.load(long(name).gguf, kv_type=kv_type) as model:
        cold = model.generate(ids(length), **OPTIONS)
        held = model.save_state(path, ids(length)).prompt_tokens
    with puna.load(long(name).gguf, kv_type=kv_type) as model:
        assert model.load_state(path).prompt_tokens == held >= length - 1
        warm = model.generate(ids(length), **OPTIONS)
    assert bits(warm) == bits(cold) and warm.usage.cached_tokens == held


def _restored_logprobs(name, kv_type, path):
    with puna.load(long(name).gguf, kv_type=kv_type) as model:
        held = model.load_state(path).prompt_tokens
        reply = model.generate(ids(150), max_tokens=1, logprobs=20, temperature=0)
    assert reply.usage.cached_tokens == held >= 149
    return list(reply.logprobs[0].top.values())


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", sweep(["llama", "gemma2", "deepseek2", "qwen3next", "t5"], every=5))
def test_a_state_of_version_1_is_rotated_as_it_loads(name, kv_type, path, monkeypatch):
    """It must come far closer to the release that wrote it than a state that is taken as it is."""
    monkeypatch.setattr(saved, "_rotate_region", lambda *_: None)
    with monkeypatch.context() as released:
        released.setattr(saved, "VERSION", "1")
        released.setattr(Head, "key_rotation", 1)
        released.setattr(Head, "value_rotation", 1)
        with puna.load(long(name).gguf, kv_type=kv_type) as model:
            model.save_state(path, ids(150))
        expected = _restored_logprobs(name, kv_type, path)
    unmigrated = relative_error(_restored_logprobs(name, kv_type, path), expected)
    monkeypatch.undo()
    assert relative_error(_restored_logprobs(name, kv_type, path), expected) <= unmigrated / 10
    assert (unmigrated == 0) == (kv_type == "f16")


@pytest.mark.parametrize("name", DECODERS)
def test_a_conversation_goes_on_in_another_process(name, path):
    messages = [{"role": "user", "content": "Why is the sky blue?"}, {"role": "assistant", "content": "Air."}]
    longer = [*messages, {"role": "user", "content": "And the snow?"}]
    with puna.load(long(name).gguf) as model:
        held = model.save_state(path, messages).prompt_tokens
        expected = model.chat(longer, cache=False, **OPTIONS)
    script = f"""
import json, puna
model = puna.load({str(long(name).gguf)!r})
model.load_state({str(path)!r})
reply = model.chat({longer}, **{OPTIONS})
print(json.dumps([reply.usage.cached_tokens, [x.logprob for x in reply.logprobs]]))
"""
    result = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert result == [held, [x.logprob for x in expected.logprobs]] and held > 20


def test_another_model_or_setting_is_refused(path):
    file = long("llama").gguf
    with puna.load(file) as model:
        model.save_state(path, ids(100))
    for other, message in [
        (puna.load(long("gemma2").gguf), "another model"),
        (loaded_with(file, tensors={"blk.1.ffn_norm.weight": np.ones(64)}), "another model"),
        (loaded_with(file, {"llama.rope.freq_base": 99.0}), "another model"),
        (puna.load(file, kv_type="q8_0"), "kv_type 'f16'"),
        (puna.load(file, context=50), "99 tokens.* 50"),
    ]:
        with other, pytest.raises(puna.RequestError, match=message):
            other.load_state(path)


def test_damaged_files_are_refused(path):
    with puna.load(long("qwen3next").gguf) as model:
        model.save_state(path, ids(70))
        whole = path.read_bytes()
        random = np.random.default_rng(0)
        places = [*range(0, 500, 7), *random.integers(len(whole), size=20)]
        for data in [
            b"",
            whole[:-1],
            whole + b"0",
            *(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places),
        ]:
            path.write_bytes(data)
            with pytest.raises(puna.PunaError):
                model.load_state(path)


@pytest.mark.parametrize("name", ["gemma2", "qwen3next", "t5"])
def test_hand_edited_files_with_a_right_checksum_are_refused(name, path):
    with puna.load(long(name).gguf) as model:
        model.save_state(path, ids(200))
    with safe_open(path, "numpy") as file:
        header = file.metadata()
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    edits = [{k: x for k, x in arrays.items() if k != key} for key in arrays] + [arrays | {"more": np.ones(1)}]
    for key, x in arrays.items():
        edits += [arrays | {key: y} for y in (x.astype(np.float32), x[None], np.pad(x, (0, 64)))]
    with puna.load(long(name).gguf) as model:
        for edited in edits:
            save_file(edited, path, header | {"sha256": saved._checksum(edited)})
            with pytest.raises(puna.ModelFileError, match="does not have the arrays"):
                model.load_state(path)
        save_file(arrays, path, header | {"version": "3"})
        with pytest.raises(puna.ModelFileError, match="this version"):
            model.load_state(path)
        assert_no_leak(model._runtime.engine._scheduler.kv_cache)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_file_holds_nothing_of_other_conversations(name, path):
    contents = []
    for others in ([], [ids(300, seed=1), ids(70) + ids(40, seed=2)]):
        with puna.load(long(name).gguf) as model:
            for i, prompt in enumerate(others):
                model.generate(prompt, max_tokens=3, cache=bool(i))  # one leaves stale pages, and one shares them
            model.save_state(path, ids(70))
        with safe_open(path, "numpy") as file:
            contents.append(file.metadata())
    assert contents[0] == contents[1]


@pytest.mark.parametrize("bad", ["", "/", "a\0b", 5, b"x", "missing/state", "x" * 5000])
def test_a_bad_path_fails_only_its_own_call(bad, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with puna.load(long("llama").gguf) as model:
        other = model.stream(ids(5), max_tokens=300, ignore_eos=True)
        next(other)
        for call in (lambda: model.save_state(bad, ids(5)), lambda: model.load_state(bad)):
            with pytest.raises(puna.PunaError):
                call()
        assert list(other)[-1].finish_reason == "length"
