"""Calls of custom tools, which the model writes as JSON with one string and the client takes as that text alone."""

import json
import re
from dataclasses import replace

from puna.server.dialects.tools import Toolbox
from puna.server.request_context import Pieces
from puna.tool_calls import ToolCallDelta

_OPENING = '{"input": "'  # the parser writes all arguments with this spacing
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u.{4}|\\u(?![dD][89abAB]).{4})*+')


async def with_text_input(pieces: Pieces, toolbox: Toolbox) -> Pieces:
    """The same pieces, but the `arguments` of a custom tool's call are its text."""
    readers: dict[tuple[int, int], _InputReader] = {}

    def unwrapped(choice: int, part: ToolCallDelta) -> ToolCallDelta:
        if part.id and toolbox[part.name].kind == "custom":
            readers[choice, part.index] = _InputReader()
        reader = readers.get((choice, part.index))
        return replace(part, arguments=reader.feed(part.arguments)) if reader else part

    async for piece in pieces:
        calls = [unwrapped(piece.choice, part) for part in piece.tool_calls]
        yield replace(piece, tool_calls=calls) if calls else piece


class _InputReader:
    """Decodes the string as it arrives, holding back an escape until it is whole."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_open = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._is_open and self._unread.startswith(_OPENING):
            self._unread = self._unread.removeprefix(_OPENING)
            self._is_open = True
        found = _WHOLE_CHARACTERS.match(self._unread) if self._is_open else None
        escaped = found[0] if found else ""
        self._unread = self._unread[len(escaped) :]
        return json.loads(f'"{escaped}"')
