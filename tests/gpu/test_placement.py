"""Which device is chosen and what goes on it, mostly with the stand-in for CUDA, whose memory is what a test says."""

import gc
import logging
import subprocess
import sys

import pytest
from support import relative_error
from support.cuda import stand_in
from support.gpus import web
from support.serving import serving
from support.stepping import Stepper, ids
from support.tiny import VARIANTS, build, long, tiny

import puna
from puna.backends import devices
from puna.backends.gpu import check, cuda, gemv
from puna.engine import placement
from puna.errors import DeviceError, RequestError, ResourceError
from puna.workshop.bench import machine

pytestmark = pytest.mark.slow

CONTEXT = 128


@pytest.fixture
def no_reserve(monkeypatch):
    """No memory is set aside for the driver, so that a tiny model can fill a GPU."""
    monkeypatch.setattr(placement, "_DRIVER", 0)


def planned(path, **settings):
    return puna.fit(path, device="cuda", context=CONTEXT, **settings)


def need(gpu):
    return gpu.weights + gpu.scratch + gpu.cache


def assert_as_on_the_cpu(path, **settings):
    """The second prompt parts from the first within a page, which every place must then copy its part of."""
    ours = Stepper(path, device="cuda", context=CONTEXT, **settings)
    cpu = Stepper(path)
    for prompt in (ids(9), ids(9)[:8] + ids(3, seed=1)):
        actual, expected = (engine.generate(prompt, max_tokens=2).choices[0].logprobs for engine in (ours, cpu))
        assert [entry.token for entry in actual] == [entry.token for entry in expected]
        assert relative_error([entry.logprob for entry in actual], [entry.logprob for entry in expected]) < 1e-3


def test_a_model_that_fits_takes_one_gpu_and_no_more_memory_than_planned(no_reserve, caplog):
    driver = stand_in(cards=2)
    path = tiny("llama", wide=True).gguf
    plan = planned(path)
    (gpu,) = plan.gpus
    assert (gpu.layers, plan.weights, plan.cache, plan.context) == (2, 0, 0, CONTEXT)
    with caplog.at_level(logging.INFO, "puna"):
        engine = Stepper(path, device="cuda", context=CONTEXT, gpu_memory=need(gpu))
    engine.generate(ids(3), max_tokens=2)
    assert [record.message for record in caplog.records] == ["running on Stand-in 0 through CUDA"]
    assert gpu.weights < sum(map(len, driver.memory[0].values())) <= need(gpu) and not driver.memory[1]
    assert driver.launched[-1][1] <= 10 * gpu.layers + 5  # kernels in a step


def test_closing_a_model_frees_the_gpu_at_once(no_reserve):
    driver = stand_in()
    gc.disable()
    try:
        puna.load(tiny("qwen3next").gguf, device="cuda").close()
        assert not driver.memory[0]
    finally:
        gc.enable()


def test_layers_that_do_not_fit_stay_on_the_cpu(no_reserve, caplog, tmp_path):
    stand_in()
    path = tiny("llama").gguf
    (whole,) = planned(path).gpus
    room = need(whole) - whole.weights * 2 // 5
    plan = planned(path, gpu_memory=room)
    assert [gpu.layers for gpu in plan.gpus] == [1] and plan.weights + plan.gpus[0].weights == whole.weights
    assert_as_on_the_cpu(path, gpu_memory=room)
    assert "1 of 2 layers run on the CPU" in caplog.text
    with puna.load(path, device="cuda", context=CONTEXT, gpu_memory=room) as split, puna.load(path) as cpu:
        split.save_state(tmp_path / "state", ids(9))
        cpu.load_state(tmp_path / "state")
        restored, cold = (cpu.generate(ids(9), max_tokens=1, seed=1, logprobs=0, cache=c) for c in (True, False))
    assert restored.usage.cached_tokens == 8
    assert restored.choices[0].logprobs[0].logprob == pytest.approx(cold.choices[0].logprobs[0].logprob, abs=1e-3)
    with pytest.raises(ResourceError, match="not one layer fits"):
        planned(path, gpu_memory=whole.scratch)


def test_a_layer_that_is_only_for_images_is_not_said_to_run_on_the_cpu(caplog):
    stand_in()
    with puna.load(tiny("mllama").gguf, device="cuda") as model:
        assert [gpu.layers for gpu in model.plan.gpus] == [2] and "on the CPU" not in caplog.text


def test_experts_are_the_first_to_stay_on_the_cpu(no_reserve, caplog):
    stand_in()
    path = tiny("qwen3moe").gguf
    (whole,) = planned(path).gpus
    room = need(whole) - whole.weights * 2 // 5
    (gpu,) = planned(path, gpu_memory=room).gpus
    assert gpu.layers == whole.layers and gpu.expert_layers < whole.expert_layers
    assert_as_on_the_cpu(path, gpu_memory=room)
    assert "experts run on the CPU" in caplog.text


def test_layers_are_split_across_gpus(no_reserve):
    driver = stand_in(cards=2)
    path = build(VARIANTS["llama"].but(num_hidden_layers=4)).gguf
    (whole,) = planned(path).gpus
    room = need(whole) - whole.weights // 3
    plan = planned(path, gpu_memory=room)
    assert len(plan.gpus) == 2 and sum(gpu.layers for gpu in plan.gpus) == 4 and plan.weights == plan.cache == 0
    assert_as_on_the_cpu(path, gpu_memory=room)
    assert {driver.objects[graph][0] for graph, _ in driver.launched if graph in driver.objects} == {0, 1}


def test_the_context_and_the_cache_keep_to_the_largest_block(no_reserve, monkeypatch):
    stand_in()
    monkeypatch.setattr(cuda, "LARGEST_BLOCK", 5 << 18)
    wide = VARIANTS["llama"].but(max_position_embeddings=1 << 20)
    engine = Stepper(build(wide).gguf, device="cuda")
    (pool,) = engine.kv_cache.page_pools
    assert engine.runner.context == 64 * pool.count == 64 * ((5 << 18) // (pool.page_bytes // 2))
    assert engine.kv_cache.reserve(engine.kv_cache.empty(), engine.runner.context)
    assert not engine.kv_cache.reserve(engine.kv_cache.empty(), 1)


def test_each_pool_has_its_share_of_a_gpu(no_reserve):
    stand_in()
    path = long("granitehybrid").gguf
    (gpu,) = planned(path).gpus
    store = Stepper(path, device="cuda", context=CONTEXT, gpu_memory=need(gpu) + 5 * gpu.cache).kv_cache
    assert 5 * gpu.cache < sum(pool.count * pool.page_bytes for pool in store.pools) <= 6 * gpu.cache


def test_auto_takes_a_real_gpu_but_never_an_imitation_or_cuda(monkeypatch, caplog):
    device = web()
    driver = stand_in()
    path = tiny("llama").gguf
    monkeypatch.delenv("PUNA_DEVICE")
    monkeypatch.setattr(device, "imitated", True)
    assert not puna.fit(path).gpus and "running on the CPU: the webgpu driver finds no GPU" in caplog.text
    monkeypatch.setattr(device, "imitated", False)
    with puna.load(path) as model:
        assert [gpu.name for gpu in model.plan.gpus] == [device.name] and not driver.objects
    assert not puna.fit(path, gpu_memory=1).gpus and "running on the CPU: not one layer fits" in caplog.text


def test_a_server_checks_its_gpu_and_says_what_is_on_it():
    name = web().name
    with serving(tiny("llama").gguf, "--device", "webgpu") as server:
        server.http.post("/tokenize", {"content": "Hi"})
        (loaded,) = server.http.client.get("/api/ps").json()["models"]
        assert loaded["size_vram"] == loaded["size"] > 0 and f"running on {name}" in server.log.read_text()


def test_a_gpu_that_gives_wrong_results_is_not_used(monkeypatch, caplog, tmp_path):
    device = web()
    path = tiny("llama").gguf
    monkeypatch.delenv("PUNA_DEVICE")
    monkeypatch.setenv("PUNA_HOME", str(tmp_path))
    monkeypatch.setattr(device, "imitated", False)
    monkeypatch.setattr(devices, "verify", check.verify)
    monkeypatch.setattr(check, "_CHECKS", ["MatMul MXFP4"])
    monkeypatch.setattr(device, "_pipelines", {k: v for k, v in device._pipelines.items() if "gemv" not in k})
    monkeypatch.setattr(check, "_STEPS", [[range(1)]])
    monkeypatch.setattr(gemv, "dp4a", lambda a, b, total: total)
    with pytest.raises(DeviceError, match=r"gives wrong results \(MatMul MXFP4\)"):
        puna.load(path, device="webgpu")
    with puna.load(path) as model:
        assert not model.plan.gpus and "running on the CPU" in caplog.text and "wrong results" in caplog.text
    assert "gives wrong results (MatMul MXFP4)" in str(list(machine.gpus()))


def test_a_named_device_fails_rather_than_falls_back(monkeypatch):
    path = tiny("llama").gguf
    stand_in(cards=0)
    with pytest.raises(DeviceError, match="CUDA_ERROR_NO_DEVICE"):
        puna.load(path, device="cuda")
    monkeypatch.setitem(devices.DRIVERS, "webgpu", "absent")
    with pytest.raises(DeviceError, match=r"pip install '\.\[webgpu\]'"):
        puna.load(path, device="webgpu")
    monkeypatch.setenv("PUNA_DEVICE", "abacus")
    with pytest.raises(RequestError, match="PUNA_DEVICE"):
        puna.load(path)
    with pytest.raises(RequestError, match="gpu_memory has no use"):
        puna.load(path, device="cpu", gpu_memory=1 << 30)


def test_without_an_extra_nothing_of_the_gpu_is_imported(monkeypatch):
    monkeypatch.delenv("PUNA_DEVICE")
    script = f"""
import sys, puna
from puna.backends import devices
devices.DRIVERS["webgpu"] = "absent"
puna.load({str(tiny("llama").gguf)!r}, threads=1).close()
assert not [name for name in sys.modules if "gpu" in name or "cuda" in name or name.endswith(("wgsl", "ptx"))]
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
