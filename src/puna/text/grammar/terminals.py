"""Translates GBNF rules to Lark rules and terminals that accept the same language.

GBNF has no lexer, and llguidance needs long terminals to be fast. Every part without recursion starts as one terminal.
Those that its greedy lexer might misread are broken into their parts, until none is left.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import or_

from puna.errors import RequestError
from puna.text.grammar.gbnf import Alternatives, Characters, Node, Reference, Repeat, Series, TokenId
from puna.text.grammar.lark import IMPOSSIBLE, NOTHING, Lark

MAX_DEPTH = 150
_MAX_WORK = 1_000_000  # past this the search gives up and breaks everything, which is slow to sample but exact
_MAX_OPTIONAL = 1000  # in one terminal, since llguidance's time and memory grow with their square
_WIDE = 128  # a character set has one bit for each ASCII character, and this bit for all others
_ALL = (2 << _WIDE) - 1


@dataclass(frozen=True)
class _Shape:
    """Upper bounds on the characters that can start a match, extend a complete match, or occur in one."""

    first: int = 0
    extending: int = 0
    every: int = 0
    may_be_empty: bool = True
    height: int = 1
    optional: int = 0  # how many of its parts, one after another, may be empty


def write_gbnf(lark: Lark, rules: dict[str, Node]) -> str:
    """Add the rules to `lark`, and return the name of the root rule."""
    try:
        return _Writer(lark, rules).root()
    except RecursionError as error:
        raise _too_deep() from error


def write_terminal(lark: Lark, rules: dict[str, Node]) -> str | None:
    """The whole grammar as one terminal, or None if it cannot be one, as when it is recursive."""
    return _Writer(lark, rules).terminal()


def _too_deep() -> RequestError:
    return RequestError(f"the grammar nests more than {MAX_DEPTH} levels deep, counting references; flatten it")


def _parts(node: Node) -> list[Node]:
    return [node.part] if isinstance(node, Repeat) else node.parts if isinstance(node, Series | Alternatives) else []


def _then(a: _Shape, b: _Shape) -> _Shape:
    every = a.every | b.every
    extending = every if a.extending & b.first else b.extending | a.extending * b.may_be_empty
    return _Shape(a.first | b.first * a.may_be_empty, extending, every, a.may_be_empty and b.may_be_empty)


def _either(a: _Shape, b: _Shape) -> _Shape:
    first = a.first | b.first
    every = a.every | b.every
    empty = a.may_be_empty or b.may_be_empty
    return _Shape(first, every if a.first & b.first else a.extending | b.extending | first * empty, every, empty)


def _repeated(a: _Shape, node: Repeat) -> _Shape:
    extending = a.every if a.extending & a.first else a.extending | a.first * (node.least != node.most)
    return _Shape(a.first, extending, a.every, a.may_be_empty or not node.least)


def _one_of(node: Characters) -> _Shape:
    bits = reduce(or_, ((2 << min(high, _WIDE)) - (1 << min(low, _WIDE)) for low, high in node.ranges), 0)
    bits = (_ALL ^ bits) | 1 << _WIDE if node.negated else bits
    return _Shape(bits, 0, bits, may_be_empty=False)


def _class(node: Characters) -> str:
    # Surrogates are in no text, and llguidance refuses to name them.
    ranges = [r for low, high in node.ranges for r in ((low, min(high, 0xD7FF)), (max(low, 0xE000), high))]
    listed = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges if low <= high)
    return f"/[{'^' * node.negated}{listed}]/" if listed else "/(?s:.)/" if node.negated else IMPOSSIBLE


class _Writer:
    def __init__(self, lark: Lark, rules: dict[str, Node]) -> None:
        self._lark = lark
        self._rules = rules
        self._root = Reference("root")
        self._shapes: dict[Node, _Shape | None] = {}  # None where a part cannot be one terminal
        self._broken: set[Node] = set()
        self._texts: dict[Node, str] = {}
        self._names: dict[str, str] = {}
        self._work = 0

    def root(self) -> str:
        self._shape(self._root)
        while (misread := self._misread()) and self._work < _MAX_WORK:
            self._broken |= misread
        if self._work >= _MAX_WORK:
            self._broken = set(self._shapes)
        return self._lark.rule(self._rule_text(self._root))

    def terminal(self) -> str | None:
        return self._text(self._root) if self._shape(self._root) else None

    def _inner(self, node: Node) -> list[Node]:
        return [self._rules[node.name]] if isinstance(node, Reference) else _parts(node)

    def _shape(self, node: Node) -> _Shape | None:
        if node not in self._shapes:
            self._shapes[node] = None  # this stays the answer if the node is recursive
            inner = [self._shape(part) for part in self._inner(node)]
            shapes = [shape for shape in inner if shape]
            if len(shapes) == len(inner) and not isinstance(node, TokenId):
                height = 1 + max((shape.height for shape in shapes), default=0)
                if height > MAX_DEPTH:
                    raise _too_deep()
                shape = self._combine(node, shapes)
                counts = [part.optional for part in shapes]
                optional = max(sum(counts) if isinstance(node, Series) else max(counts, default=0), shape.may_be_empty)
                if optional <= _MAX_OPTIONAL:
                    self._shapes[node] = replace(shape, height=height, optional=optional)
        return self._shapes[node]

    def _combine(self, node: Node, shapes: list[_Shape]) -> _Shape:
        match node:
            case Characters():
                return _one_of(node)
            case Repeat():
                return _repeated(shapes[0], node)
            case Alternatives():
                return reduce(_either, shapes)
        return reduce(_then, shapes, _Shape())

    def _is_terminal(self, node: Node) -> bool:
        return isinstance(node, Characters | TokenId) or bool(self._shapes[node] and node not in self._broken)

    def _misread(self) -> set[Node]:
        """The terminals that could swallow the start of the next one, or that share a prefix with an alternative."""
        opening, following = self._neighbours()
        first = {node: shape.first if (shape := self._shapes[node]) else _ALL for node in following}
        misread = {
            node
            for node, others in following.items()
            if (shape := self._shapes[node]) and any(shape.extending & first[other] for other in others)
        }
        seen = {(others, others) for others in (opening, *following.values())}
        rivals = list(seen)
        while rivals and self._work < _MAX_WORK:
            ours, theirs = rivals.pop()
            self._work += len(ours) * len(theirs)
            for a, b in product(ours, theirs) if self._work < _MAX_WORK else ():
                if a is not b and first[a] & first[b]:
                    if self._text(a) != self._text(b):
                        misread |= {a, b}
                    if (pair := (following[a], following[b])) not in seen:
                        seen.add(pair)
                        rivals.append(pair)
        return {node for node in misread if not isinstance(node, Characters | TokenId)}

    def _neighbours(self) -> tuple[frozenset[Node], dict[Node, frozenset[Node]]]:
        """The terminals that can come first, and those that can follow each. A rule may return to any of its users."""
        links: dict[tuple[Node, bool], list[tuple[Node, bool]]] = defaultdict(list)  # between starts (False) and ends
        terminals = []
        pending = list[Node]([self._root])
        known = set[Node]()
        while pending:
            node = pending.pop()
            if node in known:
                continue
            known.add(node)
            start = (node, False)
            end = (node, True)
            if self._is_terminal(node):
                terminals.append(node)
                links[start] += [end] * bool((shape := self._shapes[node]) and shape.may_be_empty)
                continue
            parts = self._inner(node)
            pending += parts
            for series in [[part] for part in parts] if isinstance(node, Alternatives) else [parts]:
                for a, b in zip([start, *((p, True) for p in series)], [*((p, False) for p in series), end]):
                    links[a].append(b)
            if isinstance(node, Repeat):
                links[start] += [end] * (node.least == 0)
                links[node.part, True] += [(node.part, False)] * (node.most != 1)

        def reached(origin: tuple[Node, bool]) -> frozenset[Node]:
            found = {origin}
            queue = [origin]
            while queue and self._work < _MAX_WORK:
                new = set(links[queue.pop()]) - found
                found |= new
                queue += new
                self._work += 1 + len(new)
            return frozenset(node for node, is_end in found if not is_end and self._is_terminal(node))

        return reached((self._root, False)), {node: reached((node, True)) for node in terminals}

    def _text(self, node: Node) -> str:
        """A part as one terminal."""
        if node not in self._texts:
            self._texts[node] = self._terminal_text(node)
        return self._texts[node]

    def _terminal_text(self, node: Node) -> str:
        match node:
            case Characters():
                return _class(node)
            case TokenId():
                return f"<[{'^' * node.negated}{node.id}]>"
            case Reference():
                return self._text(self._rules[node.name])
        return self._lark.terminal(_joined(node, [self._text(part) for part in _parts(node)]))

    def _rule_text(self, node: Node) -> str:
        if self._is_terminal(node):
            return self._text(node)
        if not isinstance(node, Reference):
            return self._lark.rule(_joined(node, [self._rule_text(part) for part in _parts(node)]))
        if node.name not in self._names:
            self._names[node.name] = self._lark.name()
            self._lark.define(self._names[node.name], self._rule_text(self._rules[node.name]))
        return self._names[node.name]


def _joined(node: Node, texts: list[str]) -> str:
    if isinstance(node, Repeat):
        return NOTHING if node.most == 0 else f"{texts[0]}{{{node.least},{node.most or ''}}}"
    return (" | " if isinstance(node, Alternatives) else " ").join(texts) or NOTHING
