"""Checks what a caller gives to a chat template, and copies it as plain JSON data."""

from collections.abc import Mapping
from typing import Any

from puna.chat.roles import Roles
from puna.errors import RequestError

Json = dict[str, Any]

INSTRUCTING = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MAX_DEPTH = 100


def checked_messages(messages: object, roles: Roles, *, join_parts: bool) -> list[Json]:
    """`join_parts` is for templates that take a message's content only as one text."""
    copied = _plain(messages, "messages")
    if not isinstance(copied, list) or not copied:
        raise RequestError("messages must be a list of at least one message")
    return [_message(message, f"messages[{index}]", roles, join_parts) for index, message in enumerate(copied)]


def checked_tools(tools: object) -> list[Json] | None:
    copied = _plain(tools, "tools")
    if copied is not None and not _is_objects(copied):
        raise RequestError("tools must be a list of JSON objects")
    return copied or None


def checked_variables(variables: object, reserved: set[str]) -> Json:
    copied = _plain({} if variables is None else variables, "the template's variables")
    if not isinstance(copied, dict):
        raise RequestError("the template's variables must be a mapping from names to values")
    if taken := sorted(copied.keys() & reserved):
        raise RequestError(f"the template's variable {taken[0]} is set by puna; leave it out")
    return copied


def _message(given: object, where: str, roles: Roles, join_parts: bool) -> Json:
    if not isinstance(given, dict):
        raise RequestError(f"{where} must be an object with a role and content")
    # Templates expect a key to be absent where clients send null or no calls.
    message = {key: value for key, value in given.items() if value is not None and (key, value) != ("tool_calls", [])}
    role = roles.checked(message.get("role"), where)
    message["role"] = role
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if not isinstance(message.get(key, ""), str):
            raise RequestError(f"{where}.{key} must be text")
    if not _is_objects(message.get("tool_calls", [])):
        raise RequestError(f"{where}.tool_calls must be a list of objects")
    # Templates know reasoning by either of two names.
    if reasoning := next((message[key] for key in REASONING_KEYS if key in message), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if "content" in message or role != "assistant" or not (message.get("tool_calls") or reasoning):
        message["content"] = _content(message.get("content"), f"{where}.content", join_parts)
    return message


def _content(content: Any, where: str, join_parts: bool) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not _is_objects(content):
        raise RequestError(f"{where} must be text or a list of parts")
    for index, part in enumerate(content):
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise RequestError(
                f'{where}[{index}] must be a text part, like {{"type": "text", "text": "Hi"}}, or an image'
            )
    return "\n".join(part["text"] for part in content) if join_parts else list(content)


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _plain(value: object, where: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise RequestError(f"there are more than {MAX_DEPTH} levels of nesting in {where}")
    if isinstance(value, str):
        return str.__str__(value)  # an enumeration's value, not its name
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 1024):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {_plain(key, where): _plain(item, where, depth + 1) for key, item in value.items()}
    raise RequestError(f"a value of type {type(value).__name__} in {where} cannot be written as JSON")
