"""Checked access to the JSON files of a Hugging Face folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.files import open_text

Whole = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Real = Annotated[float, msgspec.Meta(ge=0, le=1e38)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e38)]

_REQUIRED: Any = object()


def read_text(path: Path) -> str:
    """The text of one of a model's files, decoded by `open_text`."""
    try:
        with open_text(path) as file:
            return file.read()
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{path} is not UTF-8 text; save it as UTF-8 or download it again") from error


def read_json(path: Path, kind: Any) -> Any:
    """The content of a JSON file, checked against a type."""
    try:
        # The standard parser, because transformers writes Infinity, which strict JSON lacks.
        return msgspec.convert(json.loads(read_text(path)), kind)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is damaged: {error}") from error


@dataclass
class JsonConfig:
    """A JSON object whose values are checked as they are asked for. Null counts as absent."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "JsonConfig":
        return cls(path, {} if optional and not path.exists() else read_json(path, dict[str, Any]))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise ModelFileError(f"{self.path} does not state {key}")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except ValueError as error:
            raise ModelFileError(f"{self.path} has a bad {key}: {error}") from error

    def count(self, key: str, default: int = _REQUIRED) -> int:
        """An integer above zero."""
        return int(self.get(key, Count, default))

    def real(self, key: str, default: float = _REQUIRED) -> float:
        """A number above zero."""
        return float(self.get(key, Positive, default))

    def section(self, key: str) -> "JsonConfig":
        """A nested object, empty if absent."""
        return JsonConfig(self.path, self.get(key, dict[str, Any], {}))

    def assume(self, **defaults: Any) -> None:
        """Supply transformers' defaults for keys that the file leaves out."""
        self.values = defaults | self.values

    def require(self, **expected: Any) -> None:
        """Refuse settings that would change the model's results but have no place in GGUF."""
        for key, value in expected.items():
            if key in self and self.values[key] != value:
                raise UnsupportedError(f"{self.path} sets {key} to {self.values[key]!r}; puna supports only {value!r}")
