"""Finds what a $ref points to, in the schema that was given. Nothing is ever fetched."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote


class References:
    def __init__(self, root: Any) -> None:
        self._root = root

    def find(self, reference: str) -> tuple[str, Any]:
        """The path of the referenced subschema, and the subschema. Raises LookupError with the cause."""
        if reference.startswith("/$defs/"):  # as LiteLLM writes them for Anthropic
            reference = f"#{reference}"
        document, _, fragment = reference.partition("#")
        if document and document not in self._named:
            raise LookupError("a $ref must point into the schema itself, as in #/$defs/name")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"#{fragment}"]
            schema_path, found = self._named[document] if document else ("#", self._root)
            for step in unquote(fragment).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError) as error:
            raise LookupError(f"{reference[:100]} leads nowhere") from error
        return schema_path + fragment, found

    @cached_property
    def _named(self) -> dict[str, tuple[str, Any]]:
        """The subschemas that have an $id or an $anchor, with their paths."""
        named: dict[str, tuple[str, Any]] = {}
        pending = [("#", self._root)]
        while pending:
            schema_path, value = pending.pop()
            if isinstance(value, dict):
                for key, prefix in (("$id", ""), ("id", ""), ("$anchor", "#")):
                    if isinstance(name := value.get(key), str):
                        named.setdefault(prefix + name.removesuffix("#"), (schema_path, value))
            members = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{schema_path}/{key}", member) for key, member in members if isinstance(member, dict | list)]
        return named
