"""Kills, full disks and concurrent jobs.

Nothing stored is lost, nothing half-written is seen, and nothing is left behind.
"""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from support import faults
from support.faults import DONE, KILLED, REFUSED, forked
from support.stores import files_of, put, weights
from support.tiny import tiny
from support.vision_models import vision_model

import puna
from puna import files, store

OLD = weights(1)
NEW = weights(2)


@pytest.fixture(params=["pull", "create", "folder", "convert", "quantize", "split"])
def job(request, registry, home, tmp_path):
    """It writes in a home that has a model and a file already."""
    put(tmp_path / "new.gguf", NEW)
    put(tmp_path / "old.gguf", OLD)
    registry.add("library/model:latest", model=NEW)
    store.create_from_modelfile("model", "FROM old.gguf", tmp_path)
    out = put(home / "out.gguf", OLD)
    return {
        "pull": lambda: store.pull("model"),
        "create": lambda: store.create_from_modelfile("model", "FROM new.gguf", tmp_path),
        "folder": lambda: store.locate(vision_model("smolvlm").folder),
        "convert": lambda: puna.convert(tiny("llama").folder, out, "f32"),
        "quantize": lambda: puna.quantize(tiny("llama").gguf, out, "f16"),
        "split": lambda: puna.split(tiny("llama").gguf, out, max_tensors=12),
    }[request.param]


def contents(home):
    return {name: data for name, data in files_of(home).items() if data and not name.startswith("kernels")}


class Rehearsal:
    """Knows what the home holds before and after an undisturbed job."""

    def __init__(self, job, home):
        self._job = job
        self._home = home
        self._copy = shutil.copytree(home, home.with_name("copy"))
        self.before = contents(home)
        job()
        self.after = contents(home)
        assert self.before != self.after

    def with_fault(self, fault):
        shutil.rmtree(self._home)
        shutil.copytree(self._copy, self._home)
        status = forked(fault, self._job)
        for name, data in contents(self._home).items():
            assert "partial" in name or data in (self.before.get(name), self.after.get(name)), name
        assert store.find("model").path.read_bytes() in (OLD, NEW) and (self._home / "out.gguf").exists()
        return status

    def recovers(self):
        """A blob whose removal was cut short stays for a week."""
        self._job()
        return {name: data for name, data in contents(self._home).items() if self._kept(name)} == self.after

    def _kept(self, name):
        return name in self.after or name not in self.before


@pytest.mark.slow
def test_a_job_killed_at_any_point_can_be_done_again(job, home):
    rehearsal = Rehearsal(job, home)
    for point in count():
        if (status := rehearsal.with_fault(faults.killed_at(point))) == DONE:
            break
        assert status == KILLED and rehearsal.recovers(), point
    assert point > 4


@pytest.mark.parametrize("fault", [faults.full_at(0), faults.full_at(50_000), faults.read_only()])
def test_a_job_that_cannot_write_says_so_and_can_be_done_again(job, home, fault):
    rehearsal = Rehearsal(job, home)
    assert rehearsal.with_fault(fault) == REFUSED
    assert not list(home.rglob(".puna-*")) and rehearsal.recovers()


def test_the_workspace_of_a_running_job_is_left_alone(tmp_path):
    with files.replacing(tmp_path / ("n" * 255)) as partial:
        partial.write_text("kept")
        assert forked(lambda: files.remove_abandoned(tmp_path)) == DONE
        files.remove_abandoned(tmp_path)
    assert files_of(tmp_path) == {"n" * 255: b"kept"}


def test_processes_share_a_store(registry, tmp_path, blobs):
    """Their models have the same weights, which each removal tries to free."""
    put(tmp_path / "new.gguf", NEW)
    registry.add("library/pulled:latest", model=NEW)

    def churn(name, make):
        for _ in range(15):
            assert make().path.read_bytes() == NEW
            assert store.copy(name, f"{name}:copy").path.read_bytes() == NEW
            assert {f"{name}:latest", f"{name}:copy"} <= {model.name for model in store.models()}
            store.delete(name)
            store.delete(f"{name}:copy")

    def create(name):
        churn(name, lambda: store.create_from_modelfile(name, "FROM new.gguf", tmp_path))

    jobs = lambda: churn("pulled", lambda: store.pull("pulled")), lambda: create("one"), lambda: create("two")
    assert [faults.outcome(process) for process in list(map(faults.start, jobs))] == [DONE] * 3
    assert blobs() == []


def test_a_listing_goes_on_when_a_model_is_removed_under_it(tmp_path, monkeypatch):
    put(tmp_path / "new.gguf", NEW)
    for name in ("kept", "removed"):
        store.create_from_modelfile(name, "FROM new.gguf", tmp_path)
    scandir = os.scandir

    def removing(path):
        if str(path).rstrip("/").endswith("library/removed"):
            Path(path, "latest").unlink()
            os.rmdir(path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", removing)
        assert [model.name for model in store.models()] == ["kept:latest"]


def test_a_manifest_that_cannot_be_opened_keeps_its_blobs(tmp_path, monkeypatch):
    put(tmp_path / "new.gguf", NEW)
    for name in ("kept", "removed"):
        store.create_from_modelfile(name, "FROM new.gguf", tmp_path)
    opened = Path.open

    def failing(path, *arguments, **keywords):
        if path.parent.name == "kept":
            raise OSError("Too many open files")
        return opened(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing)
        store.delete("removed")
    assert store.find("kept").path.read_bytes() == NEW
