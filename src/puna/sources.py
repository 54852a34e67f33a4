"""Pins the source of the packages that can change what a kernel does.

Compiled kernels are cached under a digest of that source, and puna may be upgraded under a running process. So the
files are read once, all together, just before the first of them is imported. The digest and every later import come
from those bytes, and the process keeps to one version whatever happens on the disk.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER, spec_from_file_location

_PACKAGES = (
    "puna.backends",
    "puna.graph",
    "puna.kernels",
    "puna.options",
    "puna.quant",
    "puna.workshop.quantize.encoders",
)
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_CHECKED_BYTECODE = MAGIC_NUMBER + b"\3\0\0\0"  # the header of a .pyc that is valid by its source's hash (PEP 552)


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        with open(path, "rb") as file:
            self._status = os.fstat(file.fileno())
            self.source = file.read()

    def path_stats(self, path: str) -> dict[str, float]:
        return {"mtime": self._status.st_mtime, "size": self._status.st_size}

    def get_data(self, path: str) -> bytes:
        if path == self.path:
            return self.source
        return self._bytecode(path) if path.endswith(".pyc") else super().get_data(path)

    def _bytecode(self, path: str) -> bytes:
        """Python trusts a .pyc whose source has the same size and time, as an edited file can.

        Where it can be replaced, it is given a hash that is wrong, so that Python writes one that is checked by hash.
        """
        bytecode = super().get_data(path)
        replaceable = not sys.dont_write_bytecode and os.access(os.path.dirname(path), os.W_OK)
        return _CHECKED_BYTECODE + bytes(8) if replaceable and not bytecode.startswith(_CHECKED_BYTECODE) else bytecode


class _PinnedFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not any(f"{name}.".startswith(f"{package}.") for package in _PACKAGES) or not (loaders := _loaders()):
            return None
        if name not in loaders:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec_from_file_location(name, loaders[name].path, loader=loaders[name])


def pin() -> None:
    """Nothing is read until one of the packages is imported."""
    sys.meta_path.insert(0, _PinnedFinder())


def pinned() -> dict[str, bytes]:
    """The source of each module. It is empty where puna does not run from source files, as in a frozen program."""
    return {name: loader.source for name, loader in _loaders().items()}


@cache
def _loaders() -> dict[str, _PinnedLoader]:
    loaders = {}
    for path in sorted(_files()):
        name = path[len(_ROOT) : -len(".py")].replace(os.sep, ".").strip(".").removesuffix(".__init__")
        with suppress(FileNotFoundError):  # an upgrade is under way, and this mix will have a digest of its own
            loaders[name] = _PinnedLoader(name, path)
    return loaders


def _files() -> Iterator[str]:
    for package in _PACKAGES:
        for folder, inner, names in os.walk(os.path.join(_ROOT, *package.split("."))):
            inner[:] = set(inner) - {"__pycache__"}
            yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
