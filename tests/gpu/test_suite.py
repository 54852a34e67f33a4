"""benchmarks/gpu.py and its pack, which must lose no result on a machine where time is short."""

import json
import os
import subprocess
import sys
import time
import zipfile

import click
import gpu_pack
import pytest
from gpu_suite import launches, models, stages, variants
from gpu_suite.runner import Part, Results, Setup, function_named, run_parts
from support.gpus import web

pytestmark = pytest.mark.slow

PARTS = """
import os, time

def sound(setup):
    print("a driver's remark", end="")
    yield {"pid": os.getpid()}

def wrong(setup):
    yield {"error": float("nan"), "right": False}

def failing(setup):
    yield {"first": 1}
    raise ValueError("the cause")

def crashing(setup):
    yield {"first": 1}
    os.abort()

def hanging(setup):
    yield {"first": 1}
    time.sleep(600)
"""
# It runs the parts above in place of the suite's own.
SITE = "import gpu_suite, os; gpu_suite.__path__.append(os.path.dirname(__file__))"
# As compute-sanitizer does, it lets the program finish, and then gives its findings and a status of its own.
TOOL = "import subprocess, sys; subprocess.run(sys.argv[1:]); print('a race'); sys.exit(86)"


@pytest.fixture
def setup(tmp_path):
    return Setup("webgpu", tiny=True, exhaustive=False, work=str(tmp_path))


def saved(path):
    return {part["name"]: part for part in json.loads(path.read_text(), parse_constant=pytest.fail)["parts"]}


@pytest.fixture
def run(setup, tmp_path, monkeypatch):
    (tmp_path / "trial.py").write_text(PARTS)
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(parts, seconds=300):
        results = Results(tmp_path / "stage.json", setup)
        run_parts(parts, setup, results, time.monotonic() + seconds, seconds, workers=1, reused=True)
        return saved(tmp_path / "stage.json")

    return run


def test_a_part_costs_only_its_own_result(run):
    names = ["sound", "sound again", "wrong", "failing", "crashing", "sound at last"]
    parts = [Part("sound under a tool", "trial.sound", tool=[sys.executable, "-c", TOOL])]
    found = run(parts + [Part(name, f"trial.{name.split()[0]}") for name in names])
    verdicts = ["wrong", "passed", "passed", "wrong", "failed", "crashed", "passed"]
    assert [part["verdict"] for part in found.values()] == verdicts
    assert "status 86" in found["sound under a tool"]["error"] and "a race" in found["sound under a tool"]["log"]
    assert found["sound"]["rows"] == found["sound again"]["rows"] != found["sound at last"]["rows"]
    assert found["sound"]["log"] == "a driver's remark"
    assert found["failing"]["rows"] == found["crashing"]["rows"] == [{"first": 1}]
    assert "in failing" in found["failing"]["error"] and "ValueError: the cause" in found["failing"]["error"]
    assert "in crashing" in found["crashing"]["log"]


def test_a_stage_ends_in_its_time(run):
    found = run([Part("hanging", "trial.hanging"), Part("sound", "trial.sound")], seconds=2)
    assert [part["verdict"] for part in found.values()] == ["late", "skipped"]


def test_every_part_and_constant_that_is_named_exists(setup):
    for lister in (lister for stage in stages.STAGES.values() for lister in stage.listers):
        for function in {part.function for part in function_named(lister)(setup)}:
            assert callable(function_named(function))
    for name in variants.VARIANTS:
        variants.patched(name).close()


def test_each_launch_of_a_step_is_named(setup):
    web()
    with launches.spying(setup) as spy, models.load_on_gpu(setup, "4 layers of 7B Q4_0") as model:
        assert next(launches.steps(setup, model)) == {"depth": 0, "rows": 1}
        before = model.logits([5])
        names = [spy.name(launch) for launch in spy.launches]
        assert spy.microseconds(len(names), runs=1) > 0 and (model.logits([5]) == before).all()
    assert all(names) and sum(name.startswith("matmul.") for name in names) >= 2 * 4 + 1


def test_a_pack_runs_its_own_tree_and_wheels(tmp_path, monkeypatch):
    with zipfile.ZipFile(wheel := tmp_path / "gguf-0-py3-none-any.whl", "w") as archive:
        archive.writestr("gguf.py", "raise ImportError('the packed one')")
    gpu_pack.write_pack(pack := tmp_path / "pack.pyz", [wheel])
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert subprocess.run([sys.executable, pack, "threads"], cwd=tmp_path, env=environment).returncode == 1
    (part,) = saved(tmp_path / "gpu-results" / "threads.json").values()
    assert "the packed one" in part["error"] and str(gpu_pack.ROOT) not in part["error"]

    monkeypatch.setattr(gpu_pack, "LIMIT", 1 << 10)
    with pytest.raises(click.ClickException, match="more than"):
        gpu_pack.write_pack(pack, [wheel])
