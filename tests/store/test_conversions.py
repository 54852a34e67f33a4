"""What is made of a user's folder stays for as long as it is needed, and no longer."""

import os
import shutil
import subprocess
import sys

import pytest
from support.command import puna_here
from support.stores import put
from support.tiny import tiny
from support.vision_models import vision_model

from puna import store
from puna.errors import ModelFileError
from puna.gguf import read

SERVER = "import sys; from puna import store; print(store.as_stored(sys.argv[1]).path, flush=True); input()"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("llama").folder, tmp_path / "model")


@pytest.fixture
def kept(home):
    return lambda: sorted(home.rglob("*.gguf"))


def elsewhere(folder):
    """Another process that has been given the folder's conversion, and that conversion's path."""
    process = subprocess.Popen([sys.executable, "-c", SERVER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return process, process.stdout.readline().decode().strip()


def test_a_conversion_stays_until_the_process_that_has_it_ends(folder, kept):
    server, served = elsewhere(folder)
    with server:
        (folder / "config.json").chmod(0o640)
        newer = store.locate(folder)
        puna_here("rm", folder)
        assert str(newer) != served and list(map(str, kept())) == [served]
        server.kill()
    assert store.conversions.listed() == kept() == []


def test_conversions_of_folders_that_have_moved_or_gone_are_removed(tmp_path, home, kept):
    folder = shutil.copytree(vision_model("smolvlm").folder, tmp_path / "0")
    for number in range(1, 3):
        store.locate(folder)
        folder = folder.rename(tmp_path / str(number))
    process, path = elsewhere(tiny("llama").folder)
    process.communicate(b"\n")
    source = store.resolve(folder)
    assert set(map(str, kept())) == {str(source.path), str(source.projectors[0]), path}

    [_, row] = puna_here("list", folder).splitlines()
    assert (row.split()[0], row.split()[-1]) == (f"{folder}:latest", "converted")
    shutil.rmtree(folder)
    puna_here("rm", f"{folder}:latest", tiny("llama").folder)
    assert not list(home.glob("models/v1/folders/*"))


def test_an_earlier_versions_conversions_are_used_or_removed_when_unused(folder, kept, home):
    process, path = elsewhere(folder)
    process.communicate(b"\n")
    next(home.rglob("source.json")).unlink()
    orphans = [put(home / f"models/v1/folders/{name}/latest/{name}.gguf", b"GGUF") for name in ("old", "recent")]
    os.utime(orphans[0], (0, 0))
    assert str(store.locate(folder, progress=pytest.fail)) == path
    assert [conversion.name for conversion in store.conversions.listed()] == [f"{folder}:latest"]
    assert set(map(str, kept())) == {path, str(orphans[1])}


def test_weights_may_have_any_name_if_there_is_one_set(folder):
    weights = (folder / "model.safetensors").rename(folder / "tuned [v2].safetensors")
    for ignored in ("._tuned.safetensors", "adapter_model.safetensors", "consolidated.safetensors"):
        put(folder / ignored, b"not these")
    assert read(store.locate(folder)).tensors.keys() == read(tiny("llama").gguf).tensors.keys()
    shutil.copy(weights, folder / "other.safetensors")
    with pytest.raises(ModelFileError, match=r"several sets.*other\.safetensors"):
        store.locate(folder)


def test_shards_need_no_index(folder):
    (folder / "model.safetensors").unlink()
    tiny("llama").model.save_pretrained(folder, max_shard_size="200KB")
    (folder / "model.safetensors.index.json").unlink()
    assert read(store.locate(folder)).tensors.keys() == read(tiny("llama").gguf).tensors.keys()
    next(folder.glob("model-00002*")).unlink()
    with pytest.raises(ModelFileError, match="shards of its weights"):
        store.locate(folder)
