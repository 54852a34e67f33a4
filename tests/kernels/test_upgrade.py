"""puna's files change under a running process."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import puna

# It waits for a line, and only then imports the module that changes and asks the cache for that module's "kernel".
PROGRAM = """
import {early}
print(flush=True)
input()
from puna.backends import late
from puna.kernels.cache import ObjectCache
print(late.CODE.decode(), ObjectCache("toolchain").fetch("kernel", lambda: late.CODE).decode())
"""


class Installation:
    def __init__(self, folder):
        self.package = folder / "site" / "puna"
        shutil.copytree(Path(puna.__file__).parent, self.package, ignore=shutil.ignore_patterns("__pycache__"))
        self.module = self.package / "backends" / "late.py"
        self._environment = os.environ | {"PYTHONPATH": str(folder / "site"), "PUNA_HOME": str(folder / "home")}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def install(self, version, time):
        """Versions have one size, and their bytecode is compiled as pip does it."""
        self.module.write_text(f"CODE = b'{version}'\n")
        os.utime(self.module, (time, time))
        compileall.compile_file(self.module, quiet=2)

    def start(self, early="puna", *flags):
        command = [sys.executable, "-P", *flags, "-c", PROGRAM.format(early=early)]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self._environment)
        process.stdout.readline()
        return process


@pytest.fixture
def site(tmp_path):
    site = Installation(tmp_path)
    site.install("old", 1e9)
    return site


def versions(process):
    """Of the module that it loaded, and of the kernel that the cache gave it."""
    return process.communicate("\n")[0].split()


@pytest.mark.parametrize("flags", [[], ["-B"]])
@pytest.mark.parametrize("early", ["puna.graph", "puna.kernels.cache"])
def test_a_running_process_keeps_its_version_and_the_new_one_gets_its_own_kernels(site, early, flags):
    old = site.start(early, *flags)
    site.install("new", 2e9)
    assert versions(old) == ["old", "old"]
    assert versions(site.start()) == ["new", "new"]
    site.install("old", 1e9)
    assert versions(site.start()) == ["old", "old"]


def test_an_old_process_takes_no_kernel_from_the_new_version(site):
    old = site.start("puna.kernels")
    site.install("new", 2e9)
    assert versions(site.start()) == ["new", "new"]
    shutil.rmtree(site.package / "backends")
    assert versions(old) == ["old", "old"]


def test_an_edit_that_keeps_size_and_time_is_not_hidden_by_old_bytecode(site):
    site.install("new", 1e9)
    assert versions(site.start()) == ["new", "new"]
    site.install("two", 1e9)
    assert versions(site.start()) == ["two", "two"]
