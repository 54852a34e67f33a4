"""How each dialect writes an error and frames a stream. The path alone decides, so that early errors fit it too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec
from starlette.responses import Response

from puna.errors import ContextError, ModelNotFoundError, PunaError
from puna.server.errors import status_of
from puna.server.messages import Json

T = TypeVar("T")

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
# Clients match on these words, and then shorten their history and try again.
_OVERFLOWS = {
    "/api/embed": "the input length exceeds the context length: {cause}",
    "/api/": "the prompt is longer than the context length currently available to the model: {cause}",
    "/v1/messages": "prompt is too long: {tokens} tokens > {context} maximum",
    "/v1/responses": "Your input exceeds the context window of this model: {cause}",
    **dict.fromkeys(
        ["/v1/", "/chat/completions"],
        "This model's maximum context length is {context} tokens. However, your messages resulted in {tokens} tokens:"
        " {cause}",
    ),
    "": "request ({tokens} tokens) exceeds the available context size ({context} tokens): {cause}",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class WireFormat:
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
    described = {"code": status_of(error), "message": str(error), "type": kind}
    if isinstance(error, ContextError):
        described |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"error": described}


def _data(frame: Json, text: bytes) -> bytes:
    return b"data: %b\n\n" % text


def _named(frame: Json, text: bytes) -> bytes:
    return b"event: %b\n" % frame.get("type", "error").encode() + _data(frame, text)


_WIRES = {
    "/api/": WireFormat(lambda error: {"error": str(error)}, lambda _, text: text + b"\n", "application/x-ndjson"),
    "/v1/messages": WireFormat(_anthropic_error, _named),
    "/v1/responses": WireFormat(_openai_error, _named),
    "/v1/": WireFormat(_openai_error, _data, end=b"data: [DONE]\n\n"),
    "/chat/completions": WireFormat(_openai_error, _data, end=b"data: [DONE]\n\n"),
    "": WireFormat(_llama_error, _data),
}


def wire_format_of(path: str) -> WireFormat:
    wire = _for_path(_WIRES, path)
    return replace(wire, error=lambda error: wire.error(_worded(error, path)))


def _for_path(table: dict[str, T], path: str) -> T:
    return next(value for prefix, value in table.items() if path.startswith(prefix))


def _worded(error: PunaError, path: str) -> PunaError:
    if not isinstance(error, ContextError):
        return error
    message = _for_path(_OVERFLOWS, path).format(tokens=error.tokens, context=error.context, cause=error)
    return ContextError(message, error.tokens, error.context)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


def error_response(path: str, error: PunaError) -> Response:
    return json_response(wire_format_of(path).error(error), status_of(error))
