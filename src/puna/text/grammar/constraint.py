"""The constraint that a caller puts on an answer."""

import json
from collections.abc import Mapping
from typing import Any, get_origin

from puna.errors import RequestError
from puna.text.grammar import lark as notation
from puna.text.grammar.gbnf import read_gbnf
from puna.text.grammar.lark import Lark
from puna.text.grammar.schema import Schema
from puna.text.grammar.terminals import write_gbnf
from puna.text.tokenizer import Tokenizer


class Constraint:
    """One of a schema, a regular expression and a GBNF grammar. `rule` is its name in `lark`."""

    def __init__(
        self, tokenizer: Tokenizer, schema: Any = None, regex: Any = None, grammar: Any = None, *, strict: bool = True
    ) -> None:
        if sum(given is not None for given in (schema, regex, grammar)) > 1:
            raise RequestError("give only one of schema, regex and grammar")
        self.lark, self.is_json = Lark(), schema is not None
        self._adapter: Any = None
        self.loosened: list[str] = []
        if schema is not None:
            prepared = Schema(self._json_schema(schema), lenient=not strict)
            self.rule = prepared.rule(self.lark, prepared.root)
            self.loosened = prepared.loosened
        elif isinstance(regex, str):
            notation.check_regex(regex, "the regex")
            self.rule = self.lark.rule(notation.regex(regex))
            if fault := notation.fault(self.lark.source(self.rule)):
                raise RequestError(f"the regex cannot be enforced: {fault}")
        elif isinstance(grammar, str):
            self.rule = write_gbnf(self.lark, read_gbnf(grammar, tokenizer))
        else:
            raise RequestError("a regex or a grammar must be text")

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
