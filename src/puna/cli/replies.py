"""Shows a reply as it is written, and then how it ended."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from puna.cli.terminal import note, write

if TYPE_CHECKING:
    from puna import Model, Piece, Reply


class Printer:
    """Shows one reply. Its `text` is what has been shown, also after an interrupt."""

    def __init__(self, model: "Model", verbose: bool) -> None:
        self._context, self._verbose = model.context, verbose
        self._texts: list[str] = []
        self._start = time.perf_counter()

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def stream(self, pieces: Generator["Piece", None, None]) -> None:
        first = None
        try:
            with closing(pieces):
                for piece in pieces:
                    first = first or time.perf_counter()
                    self._texts.append(piece.text)
                    write(piece.text)
        finally:
            if first and not self.text.endswith("\n"):
                write("\n")
        self.report(piece, first)

    def report(self, last: "Piece | Reply", first_token: float | None = None) -> None:
        assert last.usage
        usage, end = last.usage, time.perf_counter()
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


def _pace(tokens: int, seconds: float) -> str:
    return f"in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s"
