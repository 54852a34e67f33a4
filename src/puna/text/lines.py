"""Stop conditions for code completion: llama-server's `n_indent` and `t_max_predict_ms`."""

import time


class LineLimits:
    """Ends a reply at a line indented by less than `indent`, or at the first line break after `seconds`.

    The first line continues the prompt, so its indentation is not checked. The time counts from the first text.
    """

    def __init__(self, indent: int, seconds: float | None) -> None:
        self._indent = indent
        self._seconds = seconds
        self._owed = 0  # the blanks that this line still needs
        self._began: float | None = None
        self.reached = False

    def cut(self, text: str) -> str:
        """Take some more text, and give as much of it as is within the limits."""
        if self.reached:
            return ""
        for at, character in enumerate(text if self._indent else ""):
            if self._owed and character not in " \t":
                self.reached = True
                return text[:at]
            self._owed = self._indent if character == "\n" else max(0, self._owed - 1)
        if self._seconds is not None:
            self._began = self._began or time.perf_counter()
            self.reached = "\n" in text and time.perf_counter() - self._began >= self._seconds
        return text
