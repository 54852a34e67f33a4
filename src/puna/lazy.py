"""Lets a package import its modules on first use, so that a worker which needs only a few starts without NumPy."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def exports(package: str, **names: list[str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, given the names that each of its modules exports."""
    modules = {name: module for module, own in names.items() for name in own}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
