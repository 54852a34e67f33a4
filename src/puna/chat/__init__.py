"""Chat templates, which turn conversations into prompts, and the parsing of reasoning and tool calls in replies."""

from typing import TYPE_CHECKING

from puna.lazy import exports

if TYPE_CHECKING:
    from puna.chat.template import ChatTemplate, Prompt

__all__ = ["ChatTemplate", "Prompt"]

__getattr__ = exports(__name__, template=["ChatTemplate", "Prompt"])
