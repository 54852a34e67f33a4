"""LoRA adapters give what PEFT gives, whatever else shares the step."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import llama_cpp, relative_error
from support.adapters import adapted, llama_cpp_difference, output
from support.stepping import Stepper, bits, ids
from support.tiny import long, tiny

import puna
from puna import gguf
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import rewrite
from puna.quant import FORMATS
from puna.quant.random import random_weights

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "reordered rows": ("llama", {}),
    "embeddings and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "transposed weights and a tied head": ("gpt2", {"target_modules": ["wte", "wpe", "lm_head", "c_attn", "c_fc"]}),
    "scaled embeddings": ("gemma3", {"target_modules": ["embed_tokens", "v_proj"]}),
    "rsLoRA and patterns": (
        "llama",
        {
            "use_rslora": True,
            "lora_alpha": 2,
            "rank_pattern": {"k_proj": 1, r"1\.mlp\..*": 9},
            "alpha_pattern": {"0.self_attn.q_proj": 1},
        },
    ),
    "fused projections": ("phi3", {}),
    "a projection that is split by head": ("deepseek2", {}),
    "reordered columns": ("qwen35", {}),
    "scaled weights": ("falcon-h1", {"target_modules": ["in_proj", "k_proj", "down_proj"]}),
    "experts and their router": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "interleaved experts": ("gpt-oss", EXPERTS | {"seed": 1}),
    "transposed experts": ("llama4", EXPERTS),
    "an encoder-decoder": ("t5", {"target_modules": ["q", "v"], "lora_alpha": 1}),
    "an encoder": ("bert-unpooled", {}),
}
OPTIONS = {"max_tokens": 12, "seed": 1, "logprobs": 3, "ignore_eos": True}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_what_peft_gives(case):
    name, settings = CASES[case]
    adapter = adapted(tiny(name), **settings)
    assert relative_error(adapter.base.expected, adapter.expected) > 0.1
    for device in ("cpu", "reference"):
        assert relative_error(output(adapter.base, adapters=adapter.gguf, device=device), adapter.expected) < 1e-3


@pytest.mark.parametrize(
    "case", ["reordered rows", "embeddings and head", "rsLoRA and patterns", "experts and their router"]
)
def test_llama_cpp_runs_our_adapters_alike(case, tmp_path):
    name, settings = CASES[case]
    adapter = adapted(tiny(name), **settings)
    flags = ["--lora-scaled", f"{adapter.gguf}:0.7"]
    assert llama_cpp_difference(adapter.base.gguf, flags, puna.Adapter(adapter.gguf, 0.7), tmp_path) < 0.02


@pytest.mark.parametrize("case", ["rsLoRA and patterns", "embeddings and head", "interleaved experts", "an encoder"])
def test_a_fused_model_gives_what_peft_gives(case, tmp_path):
    name, settings = CASES[case]
    adapter = adapted(tiny(name), **settings)
    halves = [puna.Adapter(adapter.gguf, scale) for scale in (0.25, 0.75)]
    puna.fuse(adapter.base.gguf, halves, tmp_path / "fused.gguf")
    assert relative_error(output(adapter.base, tmp_path / "fused.gguf"), adapter.expected) < 1e-3


def test_fusing_keeps_the_other_tensors_and_does_not_round_the_change_away(tmp_path):
    adapter = adapted(tiny("llama"), target_modules=["v_proj"])
    small = llama_cpp.quantize(adapter.base.gguf, tmp_path / "q4.gguf", "Q4_0")
    puna.fuse(small, adapter.gguf, fused := tmp_path / "fused.gguf")
    before = gguf.read(small).tensors
    after = gguf.read(fused).tensors
    changed = {name: t.format.name for name, t in after.items() if t.data.tobytes() != before[name].data.tobytes()}
    assert changed == {"blk.0.attn_v.weight": "F16", "blk.1.attn_v.weight": "F16"}
    expected = output(adapter.base, small, adapters=adapter.gguf, device="reference")
    assert relative_error(output(adapter.base, fused, device="reference"), expected) < 2e-3
    assert relative_error(llama_cpp.logits(fused, adapter.base.tokens), expected) < 0.05


def test_fusing_refuses_its_inputs_and_a_tied_head(tmp_path):
    adapter = adapted(tiny("gpt2"), target_modules=["c_attn"])
    for out in (adapter.gguf, adapter.base.gguf):
        with pytest.raises(puna.RequestError, match="own files"):
            puna.fuse(adapter.base.gguf, adapter.gguf, out)
    with pytest.raises(puna.UnsupportedError, match="one matrix"):
        puna.fuse(adapter.base.gguf, adapted(tiny("gpt2"), target_modules=["wte"]).gguf, tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "settings"), [("llama", {}), ("mixtral", EXPERTS)])
def test_the_second_scale_of_nvfp4_does_not_apply_to_the_change(name, settings, tmp_path):
    adapter = adapted(tiny(name), **settings)
    format = FORMATS["NVFP4"]
    file = gguf.read(adapter.base.gguf)
    stem = "blk.0.ffn_up" + "_exps" * bool(settings)
    shape = file.tensors[f"{stem}.weight"].shape
    codes = random_weights(format, shape, np.random.default_rng(0))
    scales = np.arange(np.prod(shape[:-2]), dtype="f4") + 2
    whole = format.decode(codes).reshape(shape) * scales.reshape(*shape[:-2], 1, 1)
    packed, plain, fused = (tmp_path / f"{kind}.gguf" for kind in ("packed", "plain", "fused"))
    rewrite(file, plain, tensors={f"{stem}.weight": LazyTensor(shape, whole.view)})
    both = {
        f"{stem}.weight": LazyTensor(shape, codes.view, "NVFP4"),
        f"{stem}.scale": LazyTensor(scales.shape, scales.view),
    }
    rewrite(file, packed, tensors=both)
    puna.fuse(packed, adapter.gguf, fused)
    expected = output(adapter.base, plain, adapters=adapter.gguf, device="reference")
    assert relative_error(output(adapter.base, packed, adapters=adapter.gguf, device="reference"), expected) < 1e-3
    assert relative_error(output(adapter.base, fused, device="reference"), expected) < 2e-3


@pytest.fixture(scope="module", params=["llama", "qwen3next"])
def both(request):
    """A model with two adapters, named a and b."""
    base = long(request.param)
    files = [puna.Adapter(adapted(base, seed).gguf, name=name) for seed, name in enumerate("ab")]
    with puna.load(base.gguf, adapters=files, threads=2) as model:
        yield model


def test_different_adapters_in_one_batch_give_the_bits_that_they_give_alone(both):
    a, b = both.adapters
    alone = {(): [], ("a",): [a], (1,): [b], ("a", "b"): [a, b]}
    choices = [*alone, {"b": -0.5}]
    prompt = ids(20) * 4
    expected = []
    for adapters in [*alone.values(), [replace(b, scale=-0.5)]]:
        with puna.load(both._runtime.paths[0], adapters=adapters, threads=1, speculate=False) as model:
            expected.append(bits(model.generate(prompt, **OPTIONS)))
    assert len(set(map(repr, expected))) == len(expected)
    with ThreadPoolExecutor(len(choices)) as pool:
        for cached in (0, len(prompt) - 1):
            replies = list(pool.map(lambda choice: both.with_adapters(choice).generate(prompt, **OPTIONS), choices))
            assert list(map(bits, replies)) == expected
            assert [reply.usage.cached_tokens for reply in replies] == [cached] * len(choices)


def test_drafts_change_nothing():
    base = long("llama")
    adapter = adapted(long("llama"), lora_alpha=0.2).gguf
    with puna.load(base.gguf, adapters=adapter, speculate=False, threads=1) as plain:
        expected = bits(plain.generate(ids(9), **OPTIONS | {"max_tokens": 60, "temperature": 0}))
    stepper = Stepper(base.gguf, draft=base.gguf, adapters=[adapter], threads=1)
    assert bits(stepper.generate(ids(9), max_tokens=60, temperature=0)) == expected and stepper.tokens_drafted


def test_a_saved_state_belongs_to_its_adapters(both, tmp_path):
    prompt = ids(70, seed=5)
    path = tmp_path / "state"
    both.with_adapters({"b": 0.5}).save_state(path, prompt)
    with puna.load(both._runtime.paths[0], adapters=replace(both.adapters[1], scale=0.5), threads=1) as model:
        for other in ([], ["b"]):
            with pytest.raises(puna.RequestError, match="other adapters"):
                model.with_adapters(other).load_state(path)
        model.load_state(path)
        assert model.with_adapters([]).generate(prompt, **OPTIONS).usage.cached_tokens == 0
        reply = model.generate(prompt, **OPTIONS)
    assert reply.usage.cached_tokens == 69
    assert bits(reply) == bits(both.with_adapters({"b": 0.5}).generate(prompt, cache=False, **OPTIONS))


def test_a_view_keeps_its_model_open():
    adapter = adapted(tiny("llama"))
    view = puna.load(adapter.base.gguf, adapters=puna.Adapter(adapter.folder, 0), threads=1).with_adapters(0)
    gc.collect()
    assert [(each.name, each.scale, each.kind) for each in view.adapters] == [(adapter.folder.name, 1, "lora")]
    assert relative_error(view.logits(adapter.base.tokens), adapter.expected) < 1e-3


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("c", "0: a, 1: b"),
        (2, "no adapter"),
        (["a", 0], "twice"),
        ({"a": np.nan}, "scale"),
        (1.5, "choice"),
        (True, "choice"),
    ],
)
def test_a_bad_choice_is_refused(both, choice, cause):
    with pytest.raises(puna.RequestError, match=cause):
        both.with_adapters(choice)
