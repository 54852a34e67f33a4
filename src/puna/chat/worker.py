"""The child process that renders one chat template. It runs as a script, and imports little of puna.

Its settings hold the template. A job is answered with {"text": ...} or {"failure": ..., "message": ...}.
"""

import json
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from puna import gotemplate
from puna.worker_loop import Answerer, serve


class RefusalError(Exception):
    """The template called raise_exception."""


class GenerationTag(Extension):
    """{% generation %} marks the text that a model is trained on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Renderer:
    """Gives a template the settings, filters and functions that transformers gives it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._stand_ins = ""

    @cached_property
    def template(self) -> jinja2.Template | gotemplate.Template:
        if self._source.startswith(gotemplate.MARK):
            return gotemplate.Template(self._source)
        # Some templates change their lists. The data is this process's own copy, so they may.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = self._to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return environment.from_string(self._source)

    def answer(self, variables: dict[str, Any], stand_ins: str, max_length: int) -> dict[str, str]:
        self._stand_ins = stand_ins
        try:
            chunks = []
            for chunk in self.template.generate(variables):
                chunks.append(chunk)
                max_length -= len(chunk)
                if max_length < 0:
                    return _failure("template", "writes far more text than it is given")
            return {"text": "".join(chunks)}
        except jinja2.TemplateSyntaxError as error:
            return _failure("template", f"has an error on line {error.lineno}: {error.message}")
        except gotemplate.TemplateError as error:
            return _failure("template", str(error))
        except jinja2.exceptions.SecurityError as error:
            return _failure("template", f"does what a template may not: {error}")
        except (MemoryError, RecursionError):
            return _failure("template", "needs too much memory")
        except RefusalError as error:
            return _failure("request", f"refuses this conversation: {error}")
        except Exception as error:  # a template's expressions can raise anything
            return _failure("request", f"fails on this conversation: {type(error).__name__}: {error}")

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        text = json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_listed
        )
        for stand_in in self._stand_ins if ensure_ascii else "":
            text = text.replace(json.dumps(stand_in)[1:-1], stand_in)
        return text


def _listed(value: Any) -> list[Any]:
    """Filters such as `map` give iterators."""
    if isinstance(value, jinja2.Undefined):
        raise TypeError("an undefined value cannot be written as JSON")
    return list(value)


def _refuse(message: object) -> NoReturn:
    raise RefusalError(message)


def _failure(cause: str, message: str) -> dict[str, str]:
    return {"failure": cause, "message": " ".join(message[:500].split())}


def _answer_line(renderer: Renderer, line: bytes) -> bytes:
    try:
        answer = json.dumps(renderer.answer(**json.loads(line)), ensure_ascii=False)
        return answer.encode(errors="surrogatepass")
    except MemoryError:
        return json.dumps(_failure("template", "needs too much memory")).encode()


def _prepare(settings: dict[str, Any]) -> Answerer:
    renderer = Renderer(settings["source"])
    with suppress(Exception):  # each job raises the error again, and reports it
        _ = renderer.template
    return partial(_answer_line, renderer)


if __name__ == "__main__":
    serve(_prepare)
