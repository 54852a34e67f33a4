"""The constraint that a caller puts on an answer."""

import json
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, get_origin

from puna.errors import RequestError
from puna.text.grammar import lark as notation
from puna.text.grammar.gbnf import TokenLookup, read_gbnf
from puna.text.grammar.isolation import isolated
from puna.text.grammar.lark import Lark
from puna.text.grammar.schema import Schema, read_schema
from puna.text.grammar.terminals import write_gbnf
from puna.text.grammar.worker import ask


class Constraint:
    """One of a schema, a regular expression and a GBNF grammar. `rule` is its name in `lark`."""

    def __init__(
        self, tokenizer: TokenLookup, schema: Any = None, regex: Any = None, grammar: Any = None, *, strict: bool = True
    ) -> None:
        if sum(given is not None for given in (schema, regex, grammar)) > 1:
            raise RequestError("give only one of schema, regex and grammar")
        self.is_json = schema is not None
        self._adapter: Any = None
        self.loosened: list[str] = []
        if schema is not None:
            prepared = read_schema(self._json_schema(schema), lenient=not strict)
            self.lark, self.rule = isolated(_from_schema, prepared)
            self.loosened = prepared.loosened
        elif isinstance(regex, str):
            notation.check_size(regex, "the regex")
            self.lark, self.rule = isolated(_from_regex, str.__str__(regex))
        elif isinstance(grammar, str):
            notation.check_size(grammar, "the grammar")
            tokenize = partial(tokenizer.tokenize, parse_special=True)
            self.lark, self.rule = isolated(_from_gbnf, str.__str__(grammar), tokenizer.size, answer=tokenize)
        else:
            raise RequestError("a regex or a grammar must be text")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the pydantic adapter: a worker needs only the grammar, and could not import the caller's class."""
        return vars(self) | {"_adapter": None}

    def parse(self, text: str) -> Any:
        """The value of a JSON answer. None if it is cut short, or if the class's own validators refuse it."""
        try:
            return self._adapter.validate_json(text) if self._adapter else json.loads(text) if self.is_json else None
        except (ValueError, RecursionError):
            return None

    def _json_schema(self, schema: Any) -> Any:
        if isinstance(schema, Mapping | bool):
            return schema
        if isinstance(schema, type) or get_origin(schema):
            from puna.text.grammar.typed import typed_schema

            self._adapter, described = typed_schema(schema, validatable=True)
            return described
        if schema != "json":
            raise RequestError('schema must be a JSON schema, a class such as a pydantic model, or "json"')
        return {"type": "object"}


# The rest runs in a worker.


def _from_schema(schema: Schema) -> tuple[Lark, str]:
    lark = Lark()
    return lark, schema.rule(lark, schema.root)


def _from_regex(regex: str) -> tuple[Lark, str]:
    if notation.is_too_complex(regex):
        raise RequestError(f"the regex {notation.TOO_COMPLEX}; simplify it")
    lark = Lark()
    rule = lark.rule(notation.regex(regex))
    if fault := notation.fault(lark.source(rule)):
        raise RequestError(f"the regex cannot be enforced: {fault}")
    return lark, rule


def _from_gbnf(grammar: str, vocabulary_size: int) -> tuple[Lark, str]:
    lark = Lark()
    return lark, write_gbnf(lark, read_gbnf(grammar, _ParentTokenizer(vocabulary_size)))


class _ParentTokenizer:
    def __init__(self, size: int) -> None:
        self.size = size
        self._ask = cache(ask)

    def tokenize(self, text: str, *, parse_special: bool = False) -> list[int]:
        return list(self._ask(text))
