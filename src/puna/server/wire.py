"""How each dialect writes an error and frames a stream. The path decides, so that any refusal has the right shape."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from starlette.responses import Response

from puna.errors import ContextError, ModelNotFoundError, PunaError
from puna.server.engines.messages import Json
from puna.server.errors import status_of

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Wire:
    error: Callable[[PunaError], Json]
    frame: Callable[[Json, bytes], bytes]  # from an object and its JSON
    media_type: str = "text/event-stream"
    end: bytes = b""


def _type(error: PunaError, types: dict[int, str]) -> str:
    return types.get(status_of(error), "invalid_request_error")


def _openai_error(error: PunaError) -> Json:
    kind = _type(error, {500: "server_error", 503: "server_error"})
    code = {ContextError: "context_length_exceeded", ModelNotFoundError: "model_not_found"}.get(type(error))
    code = "invalid_api_key" if status_of(error) == 401 else code
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _anthropic_error(error: PunaError) -> Json:
    kind = _type(error, _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"})
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _llama_error(error: PunaError) -> Json:
    kind = _type(error, _TYPES | {500: "server_error", 503: "unavailable_error"})
    kind = "exceed_context_size_error" if isinstance(error, ContextError) else kind
    return {"error": {"code": status_of(error), "message": str(error), "type": kind}}


def _data(frame: Json, text: bytes) -> bytes:
    return b"data: %b\n\n" % text


def _named(frame: Json, text: bytes) -> bytes:
    return b"event: %b\n" % frame.get("type", "error").encode() + _data(frame, text)


_WIRES = {
    "/api/": Wire(lambda error: {"error": str(error)}, lambda _, text: text + b"\n", "application/x-ndjson"),
    "/v1/messages": Wire(_anthropic_error, _named),
    "/v1/responses": Wire(_openai_error, _named),
    "/v1/": Wire(_openai_error, _data, end=b"data: [DONE]\n\n"),
    "/chat/completions": Wire(_openai_error, _data, end=b"data: [DONE]\n\n"),
    "": Wire(_llama_error, _data),
}


def wire_of(path: str) -> Wire:
    return next(wire for prefix, wire in _WIRES.items() if path.startswith(prefix))


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


def error_response(path: str, error: PunaError) -> Response:
    return json_response(wire_of(path).error(error), status_of(error))
