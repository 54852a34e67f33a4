"""Shows a reply as it is written, and then how it ended."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, TextIO

import puna
from puna.cli.terminal import note, spelled_out, write, write_json, write_reasoning
from puna.cli.word_wrap import WordWrapper, terminal_columns

if TYPE_CHECKING:
    from puna import Model, Piece, Reply, ToolCall


class _Output:
    """Text for one stream, which is wrapped at words only if that is a terminal."""

    def __init__(self, stream: TextIO, emit: Callable[[str], None], wraps: bool) -> None:
        self._emit = emit
        self._wrapper = WordWrapper(lambda: terminal_columns(stream)) if wraps and stream.isatty() else None

    def write(self, text: str) -> None:
        self._emit(self._wrapper.feed(spelled_out(text)) if self._wrapper else text)


class Printer:
    """Shows one reply. Its `text` is what has been shown, also after an interrupt."""

    def __init__(self, model: "Model", verbose: bool, shows_reasoning: bool, wraps: bool) -> None:
        self._context = model.context
        self._verbose = verbose
        self._shows_reasoning = shows_reasoning
        self._answer = _Output(sys.stdout, write, wraps)
        self._thoughts = _Output(sys.stderr, write_reasoning, wraps)
        self._texts: list[str] = []
        self._reasoning = False  # whether a line of reasoning is open
        self._start = time.perf_counter()

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def stream(self, pieces: Generator["Piece", None, None]) -> None:
        first = None
        calls = []
        try:
            with closing(pieces):
                for piece in pieces:
                    first = first or time.perf_counter()
                    self._reason(piece)
                    calls += piece.tool_calls
                    self._texts.append(piece.text)
                    self._answer.write(piece.text)
        finally:
            self._end_reasoning()
            if first and not self.text.endswith("\n") and (self.text or not calls):
                self._answer.write("\n")
        _write_calls(puna.ToolCall.gather(calls))
        self._report(piece, first)

    def choices(self, reply: "Reply", as_json: bool) -> None:
        for number, choice in enumerate(reply.choices, 1):
            shown = choice if self._shows_reasoning else replace(choice, reasoning="")
            if as_json:
                write_json({name: value for name, value in asdict(shown).items() if name != "choices"})
            else:
                self._thoughts.write(shown.reasoning + "\n" * bool(shown.reasoning))
                self._answer.write(f"[{number}] {shown.text}\n")
                _write_calls(shown.tool_calls)
            self._report(choice)

    def _reason(self, piece: "Piece") -> None:
        if piece.reasoning and self._shows_reasoning:
            self._thoughts.write(piece.reasoning)
            self._reasoning = True
        if piece.text:
            self._end_reasoning()

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._thoughts.write("\n")
            self._reasoning = False

    def _report(self, last: "Piece | Reply", first_token: float | None = None) -> None:
        assert last.usage
        usage = last.usage
        end = time.perf_counter()
        if last.finish_reason == "length":
            full = usage.prompt_tokens + usage.completion_tokens > self._context
            cause = f"the context of {self._context} tokens is full" if full else "it reached --max-tokens"
            note(f"The reply was cut: {cause}.")
        if self._verbose:
            prompt = f"Prompt: {usage.prompt_tokens} tokens ({usage.cached_tokens} cached)"
            reply = f"Reply: {usage.completion_tokens} tokens ({usage.drafted_tokens} drafted)"
            if first_token is None:
                note(f"{prompt}. {reply}. Together {end - self._start:.2f} s.")
            else:
                note(f"{prompt} {_pace(usage.prompt_tokens - usage.cached_tokens, first_token - self._start)}")
                note(f"{reply} {_pace(max(0, usage.completion_tokens - 1), end - first_token)}")


def _write_calls(calls: list["ToolCall"]) -> None:
    for call in calls:
        write_json(asdict(call))


def _pace(tokens: int, seconds: float) -> str:
    return f"in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s"
