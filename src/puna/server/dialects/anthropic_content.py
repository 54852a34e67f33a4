"""The messages and tools of Anthropic's API, as puna's."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from puna.errors import RequestError, UnsupportedError
from puna.server.dialects import chats, tools
from puna.server.dialects.common import stated
from puna.server.dialects.tools import Toolbox
from puna.server.fields import EMPTY, Fields
from puna.server.messages import Json
from puna.tool_calls import call_entry

_SIGNATURE = "puna:"
# What Anthropic's own servers did, or only they can read, in a conversation that began there.
_FOREIGN = ("redacted_thinking", "server_tool_use", "web_search_tool_result", "tool_search_tool_result", "fallback")


def signature(reasoning: str) -> str:
    """Reasoning that is not displayed travels in its signature, as at Anthropic, so that the next turn has it."""
    return _SIGNATURE + base64.b64encode(reasoning.encode()).decode()


class Text(Fields, tag="text"):
    text: str

    hints = {"citations": EMPTY}


class ImageData(Fields):
    type: str
    data: str = ""
    content: str | list[Text] = ""
    media_type: str | None = None  # the data says which it is


class Image(Fields, tag="image"):
    source: ImageData

    @property
    def url(self) -> str:
        if self.source.type != "base64":
            raise UnsupportedError("puna fetches no images and stores no files; give each image a base64 source")
        return chats.data_url(self.source.data)


class Document(Fields, tag="document"):
    source: ImageData
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        if self.source.type not in ("text", "content"):
            raise UnsupportedError("puna reads a document only as text; send the text that it holds")
        return _lines(self.title, self.context, self.source.data or chats.text_of(self.source.content))


class SearchResult(Fields, tag="search_result"):
    content: list[Text]
    title: str = ""
    source: str = ""

    @property
    def text(self) -> str:
        return _lines(self.title, self.source, chats.text_of(self.content))


class Thought(Fields, tag="thinking"):
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNATURE)).decode()
        except ValueError as error:
            raise RequestError("the signature of a thinking block is damaged; send it as it came") from error


class Tool(Fields):
    name: str = ""
    type: str = "custom"
    input_schema: Any = None
    description: str | None = None
    input_examples: list[Any] = []
    strict: bool = False
    defer_loading: bool = False

    hints = tools.HINTS

    def plain(self) -> tools.Tool:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        return tools.Tool(
            type="function" if self.type == "custom" else self.type,
            name=self.name,
            description=_lines(self.description, *examples),
            parameters=self.input_schema,
            strict=self.strict,
            defer_loading=self.defer_loading,
        )

    def unheeded(self) -> list[str]:
        return [] if self.type in ("custom", "function") else [self.type]


class ToolReference(Fields, tag="tool_reference"):
    tool_name: str


class ChangedTool(Fields):
    type: str
    name: str = ""
    definition: Tool | None = None


class ToolAddition(Fields, tag="tool_addition"):
    tool: ChangedTool


class ToolRemoval(Fields, tag="tool_removal"):
    tool: ChangedTool


class ToolUse(Fields, tag="tool_use"):
    id: str
    name: str
    input: Any = None

    hints = {"caller": ({"type": "direct"},)}


class ToolResult(Fields, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Image | Document | SearchResult | ToolReference] = ""
    is_error: bool = False
    status: str = "completed"

    def plain(self, toolbox: Toolbox) -> Json:
        content = _content(self.content, toolbox)
        if self.is_error or self.status == "failed":
            content = (
                f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error: "}, *content]
            )
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}

    def unheeded(self) -> list[str]:
        return [] if self.status in ("completed", "failed") else ["status"]


Block = Text | Image | Document | SearchResult | Thought | ToolUse | ToolResult | ToolAddition | ToolRemoval


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    left_out = {"content": _FOREIGN}

    def plain(self, toolbox: Toolbox) -> list[Json]:
        """Each tool result becomes a message of its own."""
        blocks = [Text(self.content)] if isinstance(self.content, str) else self.content
        results = [block.plain(toolbox) for block in blocks if isinstance(block, ToolResult)]
        calls = [call_entry(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUse)]
        own = stated(
            role=self.role,
            content=_content(blocks, toolbox),
            reasoning_content=_lines(*(block.reasoning for block in blocks if isinstance(block, Thought))) or None,
            tool_calls=calls or None,
        )
        return results if results and len(results) == len(blocks) else [*results, own]


def _content(given: str | Sequence[Block | ToolReference], toolbox: Toolbox) -> str | list[Json]:
    return given if isinstance(given, str) else chats.content_of(list(_parts(given, toolbox)))


def _parts(blocks: Sequence[Block | ToolReference], toolbox: Toolbox) -> Iterator[Block]:
    """The text and images. A change of the tools is made, and becomes the text that tells the model of it."""
    for block in blocks:
        match block:
            case Text() | Image() | Document() | SearchResult():
                yield block
            case ToolReference():
                yield Text(toolbox.load([block.tool_name]))
            case ToolAddition(tool=ChangedTool(definition=Tool() as tool)):
                yield Text(toolbox.load(toolbox.add([tool.plain()], deferred=True)))
            case ToolAddition():
                yield Text(toolbox.load([block.tool.name]))
            case ToolRemoval():
                yield Text(toolbox.remove(block.tool.name))


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
