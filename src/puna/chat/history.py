"""Rewrites a conversation into what a template can show, so that no part of it is dropped."""

import hashlib
import json
import re
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

from puna.chat.call_probes import ToolFormat
from puna.chat.messages import INSTRUCTING, REASONING_KEYS, Json
from puna.chat.probes import Probe
from puna.chat.syntax import Calls
from puna.chat.tools import Tool
from puna.errors import RequestError
from puna.tool_calls import call_entry

_EXAMPLE = call_entry("a1b2c3d4e", "tool_name", {"parameter": "value"})
_READS_THINKING_PARTS = re.compile(r"""type["'\]]*\s*==\s*["']thinking["']""")


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _joined(role: str, messages: list[Json]) -> Json:
    return {"role": role, "content": "\n\n".join(filter(None, map(text_of, messages)))}


def with_reasoning(message: Json, source: str) -> Json:
    """Copy a message's reasoning to every key that templates use, and into its content if the template looks only
    there.
    """
    if not (reasoning := message.get("reasoning_content")):
        return message
    message = message | dict.fromkeys(REASONING_KEYS, reasoning)
    if "reasoning_content" in source or not _READS_THINKING_PARTS.search(source):
        return message
    text = [{"type": "text", "text": text_of(message)}] if text_of(message) else []
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def with_roles(messages: list[Json], probe: Probe) -> list[Json]:
    """Turn developer messages into system ones, and system messages into user ones, if the template would drop them."""
    if any(message["role"] == "developer" for message in messages) and not probe.reads_developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    instructs = [message["role"] in INSTRUCTING for message in messages]
    leading = [*instructs, False].index(False)
    if any(instructs[1:]) and not probe.reads_later_system:
        first = [_joined(messages[0]["role"], messages[:leading])] if leading else []
        messages = first + _as_user(messages[leading:])
    return _as_user(messages) if leading and not probe.reads_system else messages


def _as_user(messages: list[Json]) -> list[Json]:
    result = []
    for is_input, group in groupby(messages, lambda message: message["role"] in (*INSTRUCTING, "user")):
        run = list(group)
        result += [_joined("user", run)] if is_input and any(m["role"] != "user" for m in run) else run
    return result


def with_tools_described(messages: list[Json], tools: list[Tool], calls: Calls, seal: str) -> list[Json]:
    """Describe the tools in the system prompt, for a template that does not list them."""
    listing = "\n".join(json.dumps(tool.definition["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"You can use these tools:\n{listing}\n\n"
        "Once you have a tool's result, answer the user in plain text.\n\n"  # or a small model calls it for ever
        f"To use a tool, reply in this form:\n{calls.write([_EXAMPLE])}"
    )
    count = int(messages[0]["role"] in INSTRUCTING)
    return [_joined("system", [*messages[:count], {"content": 2 * seal + text}]), *messages[count:]]


def with_calls(messages: list[Json], tools: ToolFormat) -> list[Json]:
    """Rewrite earlier calls and their results in the form that the template takes, or else as text."""
    messages = _named(messages, tools.ids)
    if not tools.writes_calls:
        messages = [_written(message, tools.calls[0]) for message in messages]
    elif tools.calls[0].between is None:
        messages = _one_at_a_time(messages)
    messages = [part for message in messages for part in _fitted(message, tools)]
    if tools.writes_results:
        return messages
    result: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        texts = (f"<tool_response>\n{text_of(message)}\n</tool_response>" for message in run)
        result += [{"role": "user", "content": "\n".join(texts)}] if is_result else run
    return result


def _named(messages: list[Json], ids: str) -> list[Json]:
    """Every call gets an id that the template takes, and every result the name and id of its call."""
    result = []
    count = 0
    unanswered: dict[str, Json] = {}
    for number, message in enumerate(messages):
        if message.get("tool_calls"):
            unanswered = {}
            calls = []
            for given in message["tool_calls"]:
                name, arguments = _function(given, f"messages[{number}].tool_calls")
                id_ = str(given.get("id") or f"call{count:05}")
                calls.append(call_entry(_fitting_id(id_, name, count, ids), name, arguments))
                unanswered[id_] = calls[-1]
                count = count + 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            candidates = (id_ for id_, c in unanswered.items() if message.get("name") in (None, c["function"]["name"]))
            if answered := unanswered.pop(message.get("tool_call_id") or next(candidates, ""), None):
                message = {"name": answered["function"]["name"], **message, "tool_call_id": answered["id"]}
        result.append(message)
    return result


def _function(given: Json, where: str) -> tuple[str, Json]:
    function: Any = given.get("function", given)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"each of {where} needs a function with a name")
    arguments = function.get("arguments") or {}
    arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
    # Templates need an object, and an earlier call that was malformed must not end the conversation.
    return function["name"], arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _parsed(arguments: str) -> Any:
    """The value of some JSON, as far as it goes if a stream was cut short, or else the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(arguments.strip() or "{}") or {}

    import pydantic_core

    try:
        return pydantic_core.from_json(arguments)
    except ValueError as error:
        with suppress(ValueError):
            if str(error).startswith("EOF"):
                return pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    return arguments


def _fitting_id(id_: str, name: str, count: int, ids: str) -> str:
    if ids == "short" and not (len(id_) == 9 and id_.isalnum()):
        return hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:9]
    return f"functions.{name}:{count}" if ids == "named" else id_


def _written(message: Json, calls: Calls) -> Json:
    if not message.get("tool_calls"):
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [text_of(message), calls.write(message["tool_calls"])]))}


def _one_at_a_time(messages: list[Json]) -> list[Json]:
    """Split a message with several calls into one for each call, followed by its result."""
    starts = [i for i, message in enumerate(messages) if message["role"] != "tool" or not i]
    result = []
    for start, end in pairwise([*starts, len(messages)]):
        message = messages[start]
        calls = messages[start].get("tool_calls") or []
        order = {each["id"]: place for place, each in enumerate(calls)}
        turns = [[message | {"tool_calls": calls[:1]} if calls else message]]
        turns += [[{"role": "assistant", "tool_calls": [each]}] for each in calls[1:]]
        for answer in messages[start + 1 : end]:
            turns[order.get(answer.get("tool_call_id"), -1)].append(answer)
        result += [each for turn in turns for each in turn]
    return result


def _fitted(message: Json, tools: ToolFormat) -> list[Json]:
    if not message.get("tool_calls"):
        return [message]
    if message.get("content") and tools.no_content is None:  # the template writes calls only where there is no text
        return [_joined("assistant", [message]), *_fitted(message | {"content": None}, tools)]
    message = message | {"content": message.get("content") or tools.no_content}
    if tools.refuses_all_three and message["content"] and message.get("thinking"):
        message |= {"thinking": f"{message['thinking']}\n\n{text_of(message)}", "content": tools.no_content}
    if tools.text_arguments:
        message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
    return [message]


def _with_text_arguments(call: Json) -> Json:
    function = call["function"]
    return call_entry(call["id"], function["name"], json.dumps(function["arguments"], ensure_ascii=False))
