"""The parts of a conversation that the dialects share: content, images, tools and reasoning."""

from typing import Any, Literal, Protocol

from puna.calls import call_entry
from puna.errors import RequestError, UnsupportedError
from puna.server.dialects.common import stated
from puna.server.engines.messages import Json
from puna.server.fields import EMPTY, Fields

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Mode = Literal["auto", "none", "required"]

TOOL_EXTRAS = {"defer_loading": EMPTY, "async": EMPTY, "allowed_callers": (["direct"],)}  # OpenAI's and Anthropic's
_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}  # templates that have levels of effort know three


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    refused = TOOL_EXTRAS

    def definition(self) -> Json:
        """In every dialect, a schema may have keywords that cannot be enforced unless it is strict."""
        return stated(
            name=self.name, description=self.description, parameters=self.parameters, strict=bool(self.strict)
        )


class Tool(Fields):
    function: Function
    type: Literal["function"] = "function"


class Arguments(Fields):
    name: str
    arguments: str | Json | None = None
    index: int | None = None  # Ollama's; the order of the list says the same


class ToolCall(Fields):
    function: Arguments
    id: str | None = None
    type: Literal["function"] = "function"

    def plain(self) -> Json:
        return call_entry(self.id, self.function.name, self.function.arguments or {})


class Narrowed(Protocol):
    def limits(self) -> tuple[str, list[str]]:
        """A mode, and the names of the tools that it applies to."""


def tool_options(tools: list[Json], choice: Mode | Narrowed, parallel: bool) -> Json:
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if isinstance(choice, str):
        return options
    mode, allowed = choice.limits()
    if unknown := set(allowed) - {tool["name"] for tool in tools}:
        raise RequestError(f"tool_choice names {min(unknown)[:128]!r}, which is not among the tools")
    if len(allowed) == 1 and mode == "required":  # the prompt, and so the cache, stays the same
        return options | {"tool_choice": {"name": allowed[0]}}
    return options | {"tool_choice": mode, "tools": [tool for tool in tools if tool["name"] in allowed]}


def reasoning_options(effort: str | None) -> Json:
    if effort is None:
        return {}
    if effort == "none":
        return {"reasoning": False}
    return {"reasoning": True, "template_variables": {"reasoning_effort": _LEVELS.get(effort, effort)}}


def text_of(content: str | list[Any] | None) -> str:
    """Content that may be a list of parts, each with a `text`."""
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


def content_of(content: str | list[Any] | None) -> str | list[Json]:
    """The same, but a part with a `url` is an image."""
    if not isinstance(content, list) or not any(getattr(part, "url", None) for part in content):
        return text_of(content)
    return [
        {"type": "image", "image": url} if (url := getattr(part, "url", None)) else {"type": "text", "text": part.text}
        for part in content
    ]


def inline(url: str) -> str:
    """The server fetches nothing, and reads no file that a request names."""
    if url[:5].lower() != "data:":
        raise UnsupportedError("puna fetches no images; give each image_url inline, as a base64 data URL")
    return url


def data_url(image: str) -> str:
    """For a field of bare base64, which has no colon. Some clients send a URL there all the same."""
    return inline(image) if ":" in image[:16] else f"data:;base64,{image}"
