"""Typesets LaTeX as the part of MathML that every browser draws."""

import html
import re
import unicodedata
from contextlib import suppress
from xml.etree import ElementTree

from latex2mathml.commands import FUNCTIONS
from latex2mathml.converter import convert_to_element

from puna.server.page.markdown.nodes import Element, Node, verbatim

# LaTeX can ask for links, classes and styles. Only these elements and attributes reach the page.
_CHILD_COUNTS = dict.fromkeys(["mfrac", "mroot", "msub", "msup", "munder", "mover"], 2) | {
    "msubsup": 3,
    "munderover": 3,
}
_TAGS = {"math", "mi", "mn", "mo", "mpadded", "mphantom", "mspace", "msqrt", "mstyle", "mtable", "mtd", "mtext", "mtr"}
_ATTRIBUTES = {
    *("accent", "accentunder", "columnalign", "columnspacing", "depth", "display", "displaystyle", "fence", "form"),
    *("height", "largeop", "linethickness", "lspace", "mathcolor", "mathsize", "mathvariant", "maxsize", "minsize"),
    *("movablelimits", "notation", "rspace", "scriptlevel", "stretchy", "symmetric", "voffset", "width"),
}
# The environments that latex2mathml lacks, and the nearest that it has.
_ENVIRONMENTS = {
    **dict.fromkeys(["align", "aligned", "eqnarray", "flalign"], "align*"),
    **dict.fromkeys(["gather", "gathered", "multline"], "matrix"),
    "dcases": "cases",
}
_ENVIRONMENT = re.compile(rf"\\(begin|end)\s*\{{({'|'.join(_ENVIRONMENTS)})\*?\}}")
_ENTITY = re.compile(r"&#x[0-9A-Fa-f]+;")
_FUNCTION_NAMES = {name.removeprefix("\\") for name in FUNCTIONS}
_LIMITS = {"lim", "max", "min", "sup", "inf"}
_OPERATORS = set(":;±∓×÷⟨⟩⟵⟶⟷⟸⟹⟺⟼⩽⩾")
_OPERANDS = set("∀∃∅∇∞∠∂")
# Letters whose styled forms were in Unicode before the mathematical alphabets, and so have other names.
_OLDER_STYLES = {"FRAKTUR": "BLACK-LETTER"}


def typeset(latex: str, source: str, display: bool) -> Element:
    """A formula that cannot be typeset is shown as its source."""
    try:
        math = _element(convert_to_element(_prepared(latex, display), display="block" if display else "inline"))
    except Exception:  # latex2mathml meets a broken formula with errors of every kind
        return verbatim(source)
    return Element("span", {"class": "formula display" if display else "formula", "title": source}, [math])


def _prepared(latex: str, display: bool) -> str:
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # a model means per cent, where LaTeX would drop the rest of the line
    latex = re.sub(r"\\\\\[[-\d. ]+[a-z]{2}\]", r"\\\\", latex)  # the extra space after a row would be printed
    if display and r"\\" in latex and r"\begin" not in latex and r"\substack" not in latex:
        environment = "aligned" if "&" in latex else "gathered"
        latex = rf"\begin{{{environment}}}{latex}\end{{{environment}}}"
    return _ENVIRONMENT.sub(lambda match: rf"\{match[1]}{{{_ENVIRONMENTS[match[2]]}}}", latex)


def _element(source: ElementTree.Element) -> Element:
    if _CHILD_COUNTS.get(source.tag, len(source)) != len(source):
        raise ValueError(f"{source.tag} lacks an argument")
    tag = source.tag if source.tag in _TAGS or source.tag in _CHILD_COUNTS else "mrow"
    if tag == "msub" and (source[0].text in _LIMITS or source[0].get("movablelimits")):
        tag = "munder"
        source[0].set("movablelimits", "true")  # which puts the limit beside it again within a line
    attributes = {name: value for name, value in source.attrib.items() if name in _ATTRIBUTES}
    if source.text:
        return _token(tag, attributes, source.text)
    if source.get("linebreak"):
        attributes["width"] = "1em"  # browsers do not break a formula's lines
    children: list[Node] = [_element(child) for child in source]
    return Element(tag, attributes, children)


def _token(tag: str, attributes: dict[str, str], written: str) -> Element:
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), written)
    if tag == "mtext":
        return Element(tag, attributes, [re.sub(r"\\([%$&#_{}])", r"\1", text)])
    if text in _OPERATORS:
        tag = "mo"
    elif text in _OPERANDS:
        tag = "mi"
    if text in _OPERANDS or (text != written and text.isascii() and text.isalpha()):  # the second is \mathrm{d}
        attributes["mathvariant"] = "normal"
    elif attributes.get("mathvariant", "normal") != "normal":
        variant = attributes.pop("mathvariant")
        text = "".join(_styled(character, variant) for character in text)
    elif tag == "mi" and text in _FUNCTION_NAMES:
        attributes["class"] = "function"
    return Element(tag, attributes, [text])


def _styled(character: str, variant: str) -> str:
    """Chromium ignores mathvariant, so a bold or script letter must be that character of Unicode."""
    style = variant.upper().replace("BOLD-", "BOLD ").replace("-ITALIC", " ITALIC")
    letter = re.sub("LATIN |GREEK |LETTER ", "", unicodedata.name(character, ""))
    for name in (f"MATHEMATICAL {style} {letter}", f"{_OLDER_STYLES.get(style, style)} {letter}"):
        with suppress(KeyError):
            return unicodedata.lookup(name)
    return character
