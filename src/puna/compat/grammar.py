"""A constraint on a reply, as llama-cpp-python passes one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from puna.errors import RequestError
from puna.files import read_user_text


@dataclass(frozen=True)
class LlamaGrammar:
    fields: dict[str, Any]  # of a request

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        if not grammar:
            raise RequestError("the grammar is empty")
        return cls({"grammar": grammar})

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        return cls.from_string(read_user_text(Path(file)))

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        try:
            return cls({"json_schema": msgspec.json.decode(json_schema)})
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"the schema is not JSON: {error}") from error
