"""Receives a request's body within its lease, and tells from the raw JSON what parsing it will cost.

The parser cannot be interrupted and holds the interpreter's lock, on whichever thread it runs. So the number of values
is limited before it starts, by a count that works in short slices.
"""

import json
import re
from collections.abc import AsyncIterator

from starlette.requests import Request

from puna.errors import RequestError
from puna.server.admission import ClientState
from puna.server.errors import TooLargeError

MAX_BODY = 32 << 20
MAX_VALUES = 1 << 22
MAX_OBJECTS = 1 << 19  # texts, keys, lists and objects, which cost far more than numbers
SMALL = 16 << 10  # a body that is no larger than a connection's own buffers needs neither a place nor a lease

# The bytes of all the copies in both processes, for each byte of the body and for each value in it.
_BYTE_COST = 8
_WIDE_BYTE_COST = 14  # one emoji makes Python keep four bytes for every character of its text
_OBJECT_COST = 400
_VALUE_COST = 120
_SLICE = 1 << 16
_WIDE = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")


async def chunks(request: Request, client: ClientState) -> AsyncIterator[bytes]:
    """The body as it comes, for as long as it comes quickly enough."""
    stream = request.stream()
    while True:
        async with client.awaited():
            chunk = await anext(stream, b"")
        if not chunk:
            return
        client.moved(len(chunk))
        yield chunk


async def receive(request: Request, client: ClientState) -> bytearray:
    body = bytearray()
    expected = await _expect(int(request.headers.get("content-length", 0)), client)
    async for chunk in chunks(request, client):
        if (size := len(body) + len(chunk)) > expected:  # its length was not stated
            expected = await _expect(max(size, min(2 * expected, MAX_BODY)), client)
        body += chunk
    return body


async def _expect(size: int, client: ClientState) -> int:
    if size > MAX_BODY:
        raise TooLargeError(f"the request is larger than {MAX_BODY >> 20} MiB; send less at once")
    if size > SMALL:
        client.admit()
        async with client.awaited():
            await client.lease.hold("body", _BYTE_COST * size)
        client.restart()
    return max(size, SMALL)


def parsing_cost(body: bytes | bytearray) -> int:
    """The bytes of memory that a request with this body takes. Too many values are refused."""
    if (encoding := json.detect_encoding(body)) not in ("utf-8", "utf-8-sig"):
        try:
            body = body.decode(encoding).encode()
        except UnicodeError as error:
            raise RequestError(f"invalid request: {error}") from error
    quotes = brackets = commas = 0
    escaped = wide = False
    for start in range(0, len(body), _SLICE):
        piece = bytes(body[start + escaped : start + _SLICE])
        wide = wide or ((not piece.isascii() or b"\\u" in piece) and bool(_WIDE.search(piece)))
        piece = piece.replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        structure = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        brackets += structure.count(b"[") + structure.count(b"{")
        commas += structure.count(b",")
        if quotes // 2 + brackets > MAX_OBJECTS:
            raise TooLargeError(f"the request has more than {MAX_OBJECTS} texts, lists and objects; send less at once")
        if commas >= MAX_VALUES:
            raise TooLargeError(f"the request has more than {MAX_VALUES} values; send less at once")
    text = (_WIDE_BYTE_COST if wide else _BYTE_COST) * len(body)
    return text + _OBJECT_COST * (quotes // 2 + brackets) + _VALUE_COST * commas
