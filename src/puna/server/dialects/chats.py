"""The parts of a conversation that the dialects share: content, images, earlier calls and reasoning."""

from typing import Any, Literal

from puna.errors import RequestError, UnsupportedError
from puna.server.fields import EMPTY, NEVER, Fields
from puna.server.messages import Json
from puna.tool_calls import call_entry

# Templates that have levels of effort know three.
_LEVELS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
EFFORTS = (None, "none", *_LEVELS)


class Url(Fields):
    url: str


class Part(Fields):
    """Text or an image. Clients mix up the names that OpenAI's two APIs have for them."""

    type: Literal[
        "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal", "image_url", "input_image"
    ] = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Url | str | None = None

    refused = {"file_id": NEVER}
    hints = {"annotations": EMPTY, "logprobs": EMPTY}

    def __post_init__(self) -> None:
        self.text = self.refusal if self.text is None else self.text
        if "image" not in self.type and self.text is None:
            raise ValueError("Object missing required field `text`")

    @property
    def url(self) -> str | None:
        if "image" not in self.type:
            return None
        return inline(self.image_url.url if isinstance(self.image_url, Url) else self.image_url or "")


class Arguments(Fields):
    name: str
    arguments: Any = None
    index: int | None = None  # Ollama's; the order of the list says the same


class Input(Fields):
    name: str
    input: str = ""


class ToolCall(Fields):
    function: Arguments | None = None
    custom: Input | None = None
    id: str | None = None
    type: str = ""  # the field that is there says the same
    index: int | None = None  # left over from a stream

    def plain(self) -> Json:
        if self.custom:
            return call_entry(self.id, self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise RequestError("each of a message's tool_calls needs a function with a name")
        return call_entry(self.id, self.function.name, self.function.arguments or {})


def reasoning_options(effort: str | None) -> Json:
    """An effort that is not among `EFFORTS` asks for reasoning at the model's own level."""
    if effort is None:
        return {}
    if effort not in _LEVELS:
        return {"reasoning": effort != "none"}
    return {"reasoning": True, "template_variables": {"reasoning_effort": _LEVELS[effort]}}


def check_content(role: str, content: object) -> None:
    """A message that has lost its text on the way would be answered as if it were empty."""
    if content is None and role in ("system", "developer", "user"):
        raise ValueError(f"a {role} message needs content")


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
