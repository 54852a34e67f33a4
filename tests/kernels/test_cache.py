import os

import pytest
from support import faults

from puna.kernels.cache import ObjectCache, _warn


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    _warn.cache_clear()
    monkeypatch.setenv("PUNA_HOME", str(tmp_path))
    return tmp_path


def test_an_object_is_built_once_for_each_key_and_toolchain():
    assert ObjectCache("one").fetch("a", lambda: b"first") == b"first"
    assert ObjectCache("one").fetch("a", lambda: b"second") == b"first"
    assert ObjectCache("one").fetch("b", lambda: b"third") == b"third"
    assert ObjectCache("two").fetch("a", lambda: b"fourth") == b"fourth"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_object_is_built_and_stored_again(damage):
    cache = ObjectCache("one")
    cache.fetch("a", lambda: b"first")
    (path,) = cache.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("a", lambda: b"second") == b"second"
    assert cache.fetch("a", lambda: b"third") == b"second"


def test_a_folder_in_an_objects_place_is_replaced():
    cache = ObjectCache("one")
    cache.fetch("a", lambda: b"first")
    (path,) = cache.folder.iterdir()
    path.unlink()
    (path / "inner").mkdir(parents=True)
    assert cache.fetch("a", lambda: b"second") == cache.fetch("a", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_is_still_read():
    cache = ObjectCache("one")
    cache.fetch("a", lambda: b"first")

    def fetch():
        assert cache.fetch("b", lambda: b"new") == b"new" and cache.fetch("a", lambda: b"second") == b"first"

    assert faults.forked(faults.read_only(), fetch) == faults.DONE


def test_an_object_stored_under_another_name_is_not_trusted():
    cache = ObjectCache("one")
    cache.fetch("a", lambda: b"for a")
    (first,) = cache.folder.iterdir()
    cache.fetch("b", lambda: b"for b")
    (second,) = set(cache.folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert cache.fetch("b", lambda: b"for b") == b"for b"


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_a_folder_that_others_can_write_to_is_not_used(caplog):
    cache = ObjectCache("one")
    cache.fetch("a", lambda: b"first")
    assert cache.folder.stat().st_mode & 0o077 == 0
    cache.folder.chmod(0o777)
    assert ObjectCache("one").fetch("a", lambda: b"second") == b"second"
    assert "other users can write" in caplog.text


def test_without_a_usable_home_kernels_are_still_built(home, caplog):
    (home / "kernels").write_text("a file in the way")
    assert ObjectCache("one").fetch("a", lambda: b"first") == b"first"
    assert "PUNA_HOME" in caplog.text
