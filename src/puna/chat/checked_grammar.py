"""Builds and compiles a reply's grammar in a worker. If that fails, it loosens the schemas of non-strict tools."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from puna.chat.grammar import reply_grammar
from puna.chat.syntax import Syntax
from puna.chat.tools import Tool
from puna.errors import RequestError
from puna.text.grammar.constraint import Constraint
from puna.text.grammar.isolation import isolated
from puna.text.grammar.lark import fault

Written = tuple[str, list[str]]  # a grammar, and the schema paths that it does not enforce, as tools.NAME.PATH


def checked_grammar(
    syntax: Syntax, tools: Sequence[Tool], required: bool, parallel: bool, constraint: Constraint | None
) -> Written:
    write = partial(_attempt, syntax, required, parallel)
    written = write(tools, constraint)
    if isinstance(written, RequestError) and not all(tool.strict for tool in tools):
        for simpler in _simplifications(tools, lambda tool: isinstance(write([tool], None), RequestError)):
            if not isinstance(written := write(simpler, constraint), RequestError):
                break
    if isinstance(written, RequestError):
        raise written
    return written


def _simplifications(tools: Sequence[Tool], fails_alone: Callable[[Tool], bool]) -> Iterator[list[Tool]]:
    """Ever looser lists of tools: first only those that fail alone are simplified, and then all that are not strict."""
    yield [tool.outlined() if not tool.strict and fails_alone(tool) else tool for tool in tools]
    for properties in (True, False):
        yield [tool if tool.strict else tool.outlined(properties=properties) for tool in tools]


def _attempt(
    syntax: Syntax, required: bool, parallel: bool, tools: Sequence[Tool], constraint: Constraint | None
) -> Written | RequestError:
    try:
        return isolated(_write, syntax, tools, required, parallel, constraint)
    except RequestError as error:
        return error


def _write(
    syntax: Syntax, tools: Sequence[Tool], required: bool, parallel: bool, constraint: Constraint | None
) -> Written:
    source = reply_grammar(syntax, tools, required, parallel, constraint)
    # A constraint is compiled with the model's vocabulary next, and may name its tokens.
    if tools and (cause := fault(source)):
        raise RequestError(f"the tools cannot be enforced: {cause}; send fewer, or simplify their schemas")
    return source, [f"tools.{tool.name}.{place}" for tool in tools for place in tool.loosened]
