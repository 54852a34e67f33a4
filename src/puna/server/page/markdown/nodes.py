"""The elements that the page builds. Text is only ever a string in this tree, so it cannot become markup."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Element:
    """A block has the range of its source `lines`. If it can be continued, `opening` has lines that reopen it."""

    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Element | str"] = field(default_factory=list)
    lines: range | None = None
    opening: list[str] | None = None


Node = Element | str


def encode(node: Node) -> Any:
    """As JSON, an element is a list of its tag, its attributes and its children."""
    if isinstance(node, str):
        return node
    return [node.tag, node.attributes, [encode(child) for child in node.children]]


def verbatim(text: str) -> Element:
    return Element("span", {"class": "verbatim"}, [text])
