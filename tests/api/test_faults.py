"""What may happen around a loaded model: forks, signals, crowded cores, slow disks, and changes to its files."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from support import faults
from support.batches import chat, read, write
from support.faults import DONE, KILLED, REFUSED, forked
from support.stepping import bits
from support.tiny import long, tiny
from support.vision_models import picture, vision_model

import puna
from puna import cli
from puna.backends.cpu import calls
from puna.backends.cpu.weights import CpuWeights
from puna.engine import prepared_model
from puna.kernels import native
from puna.state import saved

OPTIONS = {"max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True, "cache": False}


def answer(model):
    return bits(model.chat("Why is the sky blue?", **OPTIONS))


@pytest.fixture(scope="module")
def path():
    return long("llama").gguf


@pytest.fixture
def model(path):
    with puna.load(path, threads=2) as loaded:
        yield loaded


@pytest.fixture
def loads_and_agrees(path, model):
    expected = answer(model)

    def check(**settings):
        with puna.load(path, **{"threads": 1} | settings) as own:
            assert answer(own) == expected

    return check


def test_a_forked_process_is_refused_the_model_and_does_no_harm(model, tmp_path):
    expected = answer(model)
    stream = model.stream("a", n=64, ignore_eos=True)
    next(stream)
    with model._runtime.prompts._lock, model._runtime.engine._lock:  # as if other threads were using it
        assert forked(lambda: answer(model)) == forked(lambda: list(stream)) == REFUSED
        assert forked(lambda: model.save_state(tmp_path / "state", "a")) == REFUSED
        assert forked(model.close) == DONE
    stream.close()
    assert answer(model) == expected


def test_a_process_forked_during_a_compilation_can_load_its_own(loads_and_agrees):
    def child():
        calls._loaded.clear()
        loads_and_agrees(threads=2)

    native.llvm_lock.acquire()
    threading.Timer(0.2, native.llvm_lock.release).start()
    assert forked(child) == DONE
    loads_and_agrees()


def test_far_more_threads_than_cores(loads_and_agrees):
    loads_and_agrees(threads=16 * min(4, os.cpu_count()))


def test_an_interrupt_stops_a_load_at_once(path, monkeypatch):
    def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(20)
        went_on.append(True)

    went_on = []
    monkeypatch.setattr(CpuWeights, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        puna.load(path, threads=1)
    assert not went_on


def test_a_terminated_command_leaves_nothing(path, tmp_path):
    def command():
        Path.replace = lambda *paths: signal.raise_signal(signal.SIGTERM)
        cli.main(["merge", str(path), str(tmp_path / "out.gguf")])

    assert forked(command) == -signal.SIGTERM and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "status"), [(faults.read_only(), DONE), (faults.full_at(100), DONE), (faults.killed_at(8), KILLED)]
)
def test_kernels_that_could_not_be_stored_are_compiled_again(fault, status, loads_and_agrees, tmp_path, monkeypatch):
    def forget_two():
        for key in [key for key in calls._loaded if "_run_as_" in key[1]]:
            del calls._loaded[key]

    monkeypatch.setenv("PUNA_HOME", str(tmp_path))
    assert forked(forget_two, fault, loads_and_agrees) == status
    assert forked(forget_two, loads_and_agrees) == DONE


def test_a_batch_job_needs_no_home(path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PUNA_HOME", str(tmp_path / "file" / "home"))
    arguments = ["batch", write(tmp_path / "in", [chat(1, str(path))]), "-o", tmp_path / "out", "--threads", 1]
    assert forked(lambda: cli.main(list(map(str, arguments)), standalone_mode=False)) == DONE
    assert [result["error"] for result in read(tmp_path / "out")] == [None]


@pytest.mark.parametrize("work", ["write", "read"])
def test_requests_go_on_while_a_state_is_written_or_read(model, tmp_path, monkeypatch, work):
    file = tmp_path / "state"
    original = getattr(saved, work)
    expected = answer(model)

    def slow(*arguments):
        meanwhile.append(pool.submit(answer, model).result(100))
        return original(*arguments)

    monkeypatch.setattr(saved, work, slow)
    meanwhile = []
    pool = ThreadPoolExecutor(1)
    assert model.save_state(file, "a b c").prompt_tokens == model.load_state(file).prompt_tokens
    assert meanwhile == [expected]


def test_a_state_that_does_not_fit_the_disk_keeps_the_old_one(model, path, tmp_path):
    model.save_state(file := tmp_path / "state", "a b c")
    old = file.read_bytes()
    assert forked(faults.full_at(1000), lambda: puna.load(path, threads=1).save_state(file, "d e f")) == REFUSED
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == old


def cut(file):
    os.truncate(file, 0)


def overwritten(file):
    shutil.copyfile(tiny("gemma2").gguf, file)


def replaced(file):
    os.replace(shutil.copy(tiny("gemma2").gguf, f"{file}.new"), file)


@pytest.mark.parametrize("change", [cut, overwritten, replaced, os.remove])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_file_that_changes_gives_the_old_answer_or_an_error(path, tmp_path, monkeypatch, change, mapped):
    file = shutil.copy(path, tmp_path)
    in_place = change in (cut, overwritten)
    planned = prepared_model.plan_memory
    monkeypatch.setattr(prepared_model, "plan_memory", lambda *arguments: replace(planned(*arguments), mapped=mapped))

    def then(use):
        own = puna.load(file, threads=1)
        expected = answer(own)
        change(file)
        use(own, expected)

    def talk(own, expected):
        assert answer(own) == expected

    assert forked(lambda: then(talk)) == (REFUSED if in_place and mapped else DONE)
    shutil.copy(path, file)
    saving = forked(lambda: then(lambda own, _: own.save_state(tmp_path / "state", "a b")))
    assert saving == (REFUSED if in_place else DONE)


def test_a_projector_that_is_cut_before_the_first_image(tmp_path):
    seeing = vision_model("smolvlm")
    file = shutil.copy(seeing.gguf, tmp_path)
    projector = shutil.copy(seeing.projector, tmp_path)

    def look():
        own = puna.load(file, threads=1)
        cut(projector)
        own.chat("What is this?", images=picture(20, 20), max_tokens=1)

    assert forked(look) == REFUSED
