"""Messages as bytes: four bytes of length, and then MessagePack. Decoding builds only the types that are expected."""

import os
import struct
from pathlib import Path
from typing import Any

import msgspec

from puna import errors
from puna.rpc.protocol import Cancel, ClientMessage, End, Grant, Open, Output, Reserve, Shrink, WorkerMessage

HEADER = struct.Struct("<I")

_PUBLIC_ERRORS = {name: each for name, each in vars(errors).items() if isinstance(each, type)}


def encode(message: ClientMessage | WorkerMessage) -> bytes:
    data = msgspec.msgpack.encode(message, enc_hook=_to_plain)
    return HEADER.pack(len(data)) + data


def _to_plain(value: Any) -> object:
    return _error_fields(value) if isinstance(value, Exception) else os.fsencode(value)


def _from_plain(kind: type, value: Any) -> object:
    if kind is not Exception:
        return Path(os.fsdecode(value))
    name, *arguments = value
    return _PUBLIC_ERRORS.get(name, errors.PunaError)(*arguments)


def _error_fields(error: Exception) -> list[object]:
    """An error crosses as its nearest public class. The message of an unexpected one could quote a prompt."""
    if not isinstance(error, errors.PunaError):
        return ["PunaError", f"the worker failed with {type(error).__name__}"]
    kind = next(each for each in type(error).__mro__ if each in _PUBLIC_ERRORS.values())
    counts = [error.tokens, error.context] if isinstance(error, errors.ContextError) else []
    return [kind.__name__, str(error).encode(errors="backslashreplace").decode(), *counts]


def decode_value(data: msgspec.Raw, kind: Any) -> Any:
    """A request or a result, which the two functions below leave encoded."""
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_from_plain)


decode_client_message = msgspec.msgpack.Decoder(Open[msgspec.Raw] | Cancel | Grant).decode
decode_worker_message = msgspec.msgpack.Decoder(
    Output[msgspec.Raw] | Reserve | Shrink | End, dec_hook=_from_plain
).decode
