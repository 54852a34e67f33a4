"""Conversations to prompts."""

from puna.chat.template import ChatTemplate, Prompt

__all__ = ["ChatTemplate", "Prompt"]
