"""Renders a template in child processes, since Jinja's own sandbox limits neither time nor memory."""

import json
from pathlib import Path
from typing import Any

from puna.errors import ModelFileError, RequestError
from puna.workers import OverrunError, WorkerPool

MAX_SECONDS = 10.0
MAX_MEMORY = 1 << 30
# A template may write this many characters of its own, and this many for each that it is given.
MAX_OWN_TEXT = 1 << 20
MAX_GROWTH = 8

_REMEDY = "give the model another chat template"


class Sandbox:
    def __init__(self, source: str) -> None:
        script = Path(__file__).with_name("worker.py")
        self._workers = WorkerPool(script, "renders the chat template", MAX_SECONDS, MAX_MEMORY, source=source)

    def render(self, variables: dict[str, Any], stand_ins: str, size: int) -> str:
        """Render the template, for variables of `size` characters. Its `tojson` leaves the stand-ins unescaped."""
        job = {"variables": variables, "stand_ins": stand_ins, "max_length": MAX_OWN_TEXT + MAX_GROWTH * size}
        try:
            return _text(json.loads(self._workers.ask(job)))
        except OverrunError:
            problem = f"crashed or ran for more than {MAX_SECONDS:g} seconds"
            raise ModelFileError(f"the chat template {problem}; {_REMEDY}") from None

    def close(self) -> None:
        self._workers.close()


def _text(answer: dict[str, str]) -> str:
    if answer.get("failure") == "request":
        raise RequestError(f"the chat template {answer['message']}")
    if "failure" in answer:
        raise ModelFileError(f"the chat template {answer['message']}; {_REMEDY}")
    return answer["text"]
