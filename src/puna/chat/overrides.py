"""What no probe can see, since models write it and their templates do not. Each is chosen by the template's text."""

from puna.chat.syntax import ARGUMENTS, NAME, Calls, Pairs, Wrapping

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

# For templates that list tools but write no calls.
UNWRITTEN_CALLS = {"List of tools: ": _LFM2}
# Second ways to write a call.
OTHER_CALLS = {"<|channel|>commentary": _HARMONY}
# Second ways to begin a text.
OTHER_TEXT_OPENS = {"<|channel|>commentary": "<|channel|>commentary<|message|>"}
