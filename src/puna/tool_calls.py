"""The tool calls that a reply holds, whole and in pieces."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from puna.errors import RequestError


@dataclass(frozen=True)
class ToolCallDelta:
    """Some more of the JSON text of a call's arguments. The first delta of a call has its id and name.

    A call that never gets a delta that is `done` was cut short, and all its text follows as content.
    """

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
    done: bool = False


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def message(self, result: object) -> dict[str, Any]:
        """Its result as a message of a conversation. What is not text is written as JSON."""
        import pydantic_core

        try:
            content = result if isinstance(result, str) else pydantic_core.to_json(result).decode()
        except pydantic_core.PydanticSerializationError as error:
            raise RequestError(f"the result of {self.name} is not fit for JSON: {error}; make it text") from error
        return {"role": "tool", "tool_call_id": self.id, "content": content}

    @classmethod
    def gather(cls, deltas: Iterable[ToolCallDelta]) -> list[Self]:
        """The calls that the deltas of one choice complete."""
        return [cls(call.id or "", call.name or "", json.loads(call.arguments)) for call in merged(deltas) if call.done]


def merged(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One delta for each call."""
    by_index: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        replace(parts[0], arguments="".join(part.arguments for part in parts), done=parts[-1].done)
        for parts in by_index.values()
    ]


def call_entry(id: str | None, name: str | None, arguments: Any) -> dict[str, Any]:
    """A call as one of a message's `tool_calls`, in OpenAI's form."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
