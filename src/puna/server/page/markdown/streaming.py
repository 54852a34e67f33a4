"""Renders a growing text without rendering its beginning again.

The page keeps a `Tail`: the source that may still change, and where its elements go. It adds new text to the tail and
has it rendered. The answer has a shorter tail, cut at the last block, list item, table row or line of code that is
certain to begin where it does. Lines that reopen the containers around the cut are put before it.
"""

import re
from typing import Any

from puna.server.page.markdown.document import parse
from puna.server.page.markdown.nodes import Element, encode
from puna.server.page.tail import Tail


def render(tail: Tail) -> dict[str, Any]:
    """The `nodes` to put at the tail's path, and the next `tail`."""
    text = re.sub(r"\r\n|\r(?!\Z)", "\n", tail.text)
    root = parse(text, tail.plain)
    _drop_context(root, tail.context, len(tail.path))
    return {"nodes": [encode(node) for node in root.children], "tail": _shortened(tail, text.split("\n"), root)}


def _drop_context(element: Element, context: int, depth: int) -> None:
    """Removes the blocks of the first lines, which only reopen containers, from that many levels of them."""
    element.children = [
        child for child in element.children if isinstance(child, str) or not child.lines or child.lines.stop > context
    ]
    if depth > 1 and element.children and isinstance(element.children[0], Element):
        _drop_context(element.children[0], context, depth - 1)


def _shortened(tail: Tail, lines: list[str], root: Element) -> Tail:
    # The last line is unfinished, and it decides whether the one before it is a table's header.
    steps = _steps_to_cut(root, range(tail.context + 1, len(lines) - 2))
    if not steps:
        return tail
    openings = {_first_line(element): element.opening for _, element in steps[:-1] if element.opening}
    context = [line for opening in openings.values() for line in opening]
    text = "\n".join(context + lines[_first_line(steps[-1][1]) :])
    path = _joined(tail.path, [index for index, _ in steps])
    return Tail(text=text, context=len(context), path=path, plain=tail.plain)


def _steps_to_cut(parent: Element, allowed: range) -> list[tuple[int, Element]]:
    """The elements from the parent down to the last that begins on an allowed line, each with its index."""
    if parent.opening is None:
        return []
    for index, child in reversed(list(enumerate(parent.children))):
        if isinstance(child, str) or not child.lines or child.lines.start >= allowed.stop:
            continue
        # A cut at the child's own first line is made before the child, not inside it.
        inner = range(max(allowed.start, child.lines.start + len(child.opening or []) + 1), allowed.stop)
        if deeper := _steps_to_cut(child, inner):
            return [(index, child), *deeper]
        return [(index, child)] if child.lines.start in allowed else []
    return []


def _first_line(element: Element) -> int:
    assert element.lines
    return element.lines.start


def _joined(path: list[int], steps: list[int]) -> list[int]:
    """The path in the whole document of a place in the tail, whose first element continues the one at `path`."""
    if steps[0] == 0 and len(path) > 1 and len(steps) > 1:
        return [path[0], *_joined(path[1:], steps[1:])]
    return [path[0] + steps[0], *steps[1:]]
