"""A model's key-value pairs, with getters that check type and range."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError

Default = TypeVar("Default")


class _Required(Enum):
    """The type of the default that stands for "no default"."""

    REQUIRED = 0


_REQUIRED = _Required.REQUIRED


class Metadata(Mapping[str, Any]):
    """Read-only metadata. A getter returns its `default`, unchecked, if the key is absent; bounds are inclusive."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer(
        self, key: str, default: Default | _Required = _REQUIRED, *, low: float = -math.inf, high: float = math.inf
    ) -> int | Default:
        if key not in self:
            return _absent(key, default)
        value = self[key]
        if type(value) is not int:
            raise _wrong(key, value, "an integer")
        _check_range(key, value, low, high)
        return value

    def number(
        self, key: str, default: Default | _Required = _REQUIRED, *, low: float = -math.inf, high: float = math.inf
    ) -> float | Default:
        if key not in self:
            return _absent(key, default)
        value = self[key]
        if type(value) not in (int, float):
            raise _wrong(key, value, "a number")
        _check_range(key, value, low, high)
        return float(value)

    def text(self, key: str, default: Default | _Required = _REQUIRED) -> str | Default:
        if key not in self:
            return _absent(key, default)
        value = self[key]
        if not isinstance(value, str):
            raise _wrong(key, value, "text")
        return value

    def flag(self, key: str, default: Default | _Required = _REQUIRED) -> bool | Default:
        if key not in self:
            return _absent(key, default)
        value = self[key]
        if not isinstance(value, bool):
            raise _wrong(key, value, "true or false")
        return value

    def texts(self, key: str, default: Default | _Required = _REQUIRED) -> list[str] | Default:
        if key not in self:
            return _absent(key, default)
        value = self[key]
        if not isinstance(value, list) or not set(map(type, value)) <= {str}:
            raise _wrong(key, value, "a list of texts")
        return list(value)

    def integers(
        self, key: str, default: Default | _Required = _REQUIRED, *, low: float = -math.inf, high: float = math.inf
    ) -> NDArray[np.int64] | Default:
        """A list of integers. A list of flags counts as one of 0 and 1."""
        if key not in self:
            return _absent(key, default)
        return self._array(key, "biu", "a list of integers", low, min(high, 2**63 - 1)).astype(np.int64)

    def numbers(
        self, key: str, default: Default | _Required = _REQUIRED, *, low: float = -math.inf, high: float = math.inf
    ) -> NDArray[np.float64] | Default:
        if key not in self:
            return _absent(key, default)
        return self._array(key, "iuf", "a list of numbers", low, high).astype(np.float64)

    def _array(self, key: str, kinds: str, expected: str, low: float, high: float) -> NDArray[Any]:
        value = self[key]
        if isinstance(value, list) and set(map(type, value)) <= {bool, int, float}:
            value = np.array(value)
        if not isinstance(value, np.ndarray) or (value.size and value.dtype.kind not in kinds):
            raise _wrong(key, value, expected)
        if value.size:
            _check_range(key, value.min().item(), low, high)
            _check_range(key, value.max().item(), low, high)
        return value


def _absent(key: str, default: Default | _Required) -> Default:
    if isinstance(default, _Required):
        raise ModelFileError(f"the model's metadata lacks {key}; download or convert the model again")
    return default


def _check_range(key: str, value: float, low: float, high: float) -> None:
    if not math.isfinite(value):
        raise _wrong(key, value, "a finite number")
    if value < low:
        raise _wrong(key, value, f"at least {low}")
    if value > high:
        raise _wrong(key, value, f"at most {high}")


def _wrong(key: str, value: object, expected: str) -> ModelFileError:
    found = "a list" if isinstance(value, list | np.ndarray) else reprlib.repr(value)
    return ModelFileError(
        f"the model's metadata has {found} in {key}, which must be {expected}; download or convert the model again"
    )
