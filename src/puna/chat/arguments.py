"""Parses a tool call's arguments in the model's notation, and streams them out as JSON."""

import ast
import json
import re
import warnings
from contextlib import suppress

from puna.chat.scanner import MismatchError, Scan, Scanner, Sink
from puna.chat.syntax import KEY, NAME, Pairs
from puna.chat.tools import Tool
from puna.text.grammar.tree import MAX_DEPTH, Node
from puna.text.grammar.unions import type_of

SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:{}\[\]]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def string_ends(pairs: Pairs, after: str) -> tuple[str, ...]:
    """The texts that end an unescaped string.

    A lone quotation mark counts only before a separator or the closing text.
    """
    if len(after.strip()) > 1:
        return after, after.lstrip()
    return tuple(after + (text.strip() or text)[:1] for text in (pairs.separator, pairs.close))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class CallArgumentParser:
    def __init__(self, scanner: Scanner, tool: Tool | None, pairs: Pairs | None, sink: Sink) -> None:
        self._scanner = scanner
        self._tool = tool
        self._pairs = pairs
        self._sink = sink
        self._quote = pairs.quote if pairs else ""

    def read(self) -> Scan[None]:
        scanner = self._scanner
        pairs = self._pairs
        tool = self._tool
        if not pairs or not tool:
            yield from scanner.run(SPACE)
            if (yield from scanner.peek()) != "{":
                raise MismatchError
            return (yield from self.value())
        open_, close, empty = (text.replace(NAME, tool.name) for text in (pairs.open, pairs.close, pairs.empty))
        more = (yield from scanner.expect(empty, open_)) == 1
        self._sink("{")
        while more:
            yield from self._pair(pairs, tool, tool.schema.root, 0)
            more = (yield from scanner.expect(close, pairs.separator)) == 1
            self._sink(", " * more)
        self._sink("}")

    def value(self, depth: int = 0) -> Scan[None]:
        """Parse a JSON value, also accepting Python's strings and constants, bare keys, and the model's own quotes."""
        scanner = self._scanner
        yield from scanner.run(SPACE)
        first = yield from scanner.peek()
        if not first or depth > MAX_DEPTH:
            raise MismatchError
        if first in "{[":
            closer = "}" if first == "{" else "]"
            self._sink(scanner.take(1))
            more = (yield from scanner.choose([closer])) is None
            while more:
                if first == "{":
                    yield from self._key()
                yield from self.value(depth + 1)
                more = (yield from scanner.expect(closer, ",")) == 1
                self._sink(", " * more)
            self._sink(closer)
        elif not (yield from self._string()):
            word = yield from scanner.run(_WORD)
            if not word[:1].isdigit() and not re.fullmatch(r"-\d.*|true|false|null", _CONSTANTS.get(word, word)):
                raise MismatchError
            self._sink(_CONSTANTS.get(word, word))

    def _key(self) -> Scan[None]:
        yield from self._scanner.run(SPACE)
        if not (yield from self._string()):
            self._sink(_quoted((yield from self._scanner.run(_BARE_KEY)).strip()))
        yield from self._scanner.expect(":")
        self._sink(": ")

    def _string(self) -> Scan[bool]:
        quotes = ['"', "'", *([self._quote] if self._quote else [])]
        index = yield from self._scanner.choose(quotes, exact=True)
        if index == 0:
            self._sink('"')
            yield from self._escaped(
                '"', lambda text: self._sink(re.sub("[\0-\x1f]", lambda c: _quoted(c[0])[1:-1], text))
            )
            self._sink('"')
        elif index == 1:
            parts: list[str] = []
            yield from self._escaped("'", parts.append)
            self._sink(_quoted(_python_string("".join(parts))))
        elif index == 2:
            yield from self._raw((self._quote,))
            self._scanner.take(len(self._quote))
        return index is not None

    def _escaped(self, quote: str, sink: Sink) -> Scan[None]:
        while (mark := (yield from self._scanner.until((quote, "\\"), sink))) == "\\":
            sink(self._scanner.take(1))
            yield from self._scanner.peek()
            sink(self._scanner.take(1))
        if mark is None:
            raise MismatchError
        self._scanner.take(1)

    def _raw(self, ends: tuple[str, ...]) -> Scan[None]:
        self._sink('"')
        if (yield from self._scanner.until(ends, lambda text: self._sink(_quoted(text)[1:-1]))) is None:
            raise MismatchError
        self._sink('"')

    def _pair(self, pairs: Pairs, tool: Tool, parent: Node, depth: int, in_array: bool = False) -> Scan[None]:
        scanner = self._scanner
        parts = list[str]()
        wrappings = [*pairs.strings, pairs.others]
        yield from scanner.until(tuple((each.before.strip() or each.before)[:1] for each in wrappings), parts.append)
        key = "".join(parts).strip()
        wrapping = wrappings[(yield from scanner.expect(*(each.before for each in wrappings)))]
        after = wrapping.after.replace(KEY, key)
        node = tool.member(parent, None if in_array else key)
        self._sink("" if in_array else _quoted(key) + ": ")
        types = tool.types(node)
        if wrapping in pairs.strings and (wrapping != pairs.others or types == {"string"}):
            yield from self._raw(string_ends(pairs, after))
        elif pairs.nesting == "pairs" and (yield from scanner.choose([pairs.separator, after], take=False)) == 0:
            yield from self._nested(pairs, tool, node, after, depth + 1)
        elif wrapping in pairs.strings and ("string" in types or pairs.nesting == "pairs"):
            parts.clear()
            yield from scanner.until(string_ends(pairs, after), parts.append)
            self._sink(_guessed("".join(parts), types))
        else:
            yield from self.value()
        yield from scanner.expect(after)

    def _nested(self, pairs: Pairs, tool: Tool, node: Node, after: str, depth: int) -> Scan[None]:
        scanner = self._scanner
        types = tool.types(node)
        if depth > MAX_DEPTH:
            raise MismatchError
        element = pairs.separator + pairs.item + pairs.others.before
        is_array = "array" in types and (yield from scanner.choose([element], take=False)) is not None
        self._sink("[" if is_array else "{")
        count = 0
        while (yield from scanner.choose([pairs.separator, after], take=False)) == 0:
            yield from scanner.expect(pairs.separator)
            self._sink(", " * bool(count))
            yield from self._pair(pairs, tool, node, depth, is_array)
            count += 1
        self._sink("]" if is_array else "}")


def _python_string(body: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # unknown escapes warn, and are kept
            return ast.literal_eval("'" + body.replace("\n", "\\n") + "'")
    except (SyntaxError, ValueError) as error:
        raise MismatchError from error


def _guessed(text: str, types: set[str]) -> str:
    """JSON for a value that could be a string or something else."""
    if not text and "string" not in types:
        return "null" if "null" in types else "[]" if "array" in types else "{}"
    scanner = Scanner()
    parts = list[str]()
    scanner.feed(text.strip(), ended=True)
    with suppress(MismatchError, ValueError):
        list(CallArgumentParser(scanner, None, None, parts.append).value())
        if "".join(scanner.taken) == text.strip() and type_of(json.loads("".join(parts))) in types - {"string"}:
            return "".join(parts)
    return _quoted(text)
