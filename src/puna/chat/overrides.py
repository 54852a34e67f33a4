"""Formats that models write but their templates do not, so no probe can detect them.

The template's text selects them.
"""

import re
from dataclasses import replace

from puna.chat.syntax import ARGUMENTS, NAME, TAG, Calls, Pairs, Wrapping

# For templates that mention reasoning but never write an earlier reply's.
THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
)

_PYTHON = Pairs("(", ", ", ")", "()", (), Wrapping("=", ""), "python")
_LFM2 = Calls("<|tool_call_start|>[", "<|tool_call_start|>", NAME + ARGUMENTS, "]<|tool_call_end|>", ", ", _PYTHON)
_RECIPIENT = "<|channel|>commentary to="
_HARMONY = Calls(_RECIPIENT + "functions.", _RECIPIENT, f"{NAME} <|constrain|>json<|message|>{ARGUMENTS}", "")
# Granite 3's templates name the first of these tags, and its models write either.
_GRANITE = tuple(
    Calls(mark + '[{"name": "', mark, f'{NAME}", "arguments": {ARGUMENTS}', "}]", '}, {"name": "')
    for mark in ("<|tool_call|>", "<tool_call>")
)
_NESTED_TAGS = re.compile(rf"\s*(?:{TAG.pattern})\s+(<\w+=)")

# For templates that list tools but write no calls.
UNWRITTEN_CALLS = {"List of tools: ": (_LFM2,), "<|tool_call|>": _GRANITE}
# Alternative formats of a call.
OTHER_CALLS = {"<|channel|>commentary": _HARMONY}
# Alternative openings of a text.
OTHER_TEXT_OPENS = {"<|channel|>commentary": "<|channel|>commentary<|message|>"}


def abridged(calls: Calls) -> list[Calls]:
    """Where one tag only wraps another, models such as Qwen3-Coder sometimes begin with the inner one."""
    if not (nested := _NESTED_TAGS.fullmatch(calls.start)):
        return []
    inner = nested[1]
    between = calls.between and calls.end + inner
    return [replace(calls, start=inner, trigger=inner, between=between, text_follows=True, abridged=True)]
