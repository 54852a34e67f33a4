"""The elements that Markdown becomes, whole and while it streams."""

import html
import json
import random
import re

import msgspec
import pytest
from markdown_it import MarkdownIt
from support.rich_text import RICH_TEXT

from puna.server.page.markdown.streaming import render
from puna.server.page.tail import Tail


def rendered(text):
    return render(Tail(text=text))["nodes"]


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2]) for node in nodes)


def walk(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from walk(node[2])


def find(text, tag):
    return [node for node in walk(rendered(text)) if node[0] == tag]


def texts(text, tag):
    return [text_of([node]) for node in find(text, tag)]


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "a*b*c, (a+b)*(c+d)*e and x*-y*z",
        "2**3**4 and x**2 + y**2",
        "|a|*|b|*|c| or 5%*3%*2 or α*β*γ",
        "2 * 3 * 4",
        "__init__.py and __main__.py",
        'if __name__ == "__main__": self.__dict__',
        "_private_.py, snake_case_name and _a_(1)",
        "f(*args, **kwargs)",
        """COUNT(*), COUNT(*), a[*].b[*] and "*" or "*".""",
        "self._cache and model.coef_",
        "*_test.go and test_*.py, or *_spec.rb and spec_*_a",
        "src/**/*.py, **/test/**, *.py,*.js and a/*/b/*/c",
        "It costs $5, or $10 with tax. 5 $ or 10 $ is fine, as is $5-$10.",
        "Use $HOME/$USER, $a+$b, $x->$y and $PATH:$HOME",
        "Price ($) and cost ($)",
        "${A}${B}, $(a)$(b), '$HOME' and '$PATH'",
        "1.*2.*3 and n!*m!*k and f(**a) + g(**b)",
        r"C:\Users\_me\.cache\*.txt and \\server\share\.git",
        '<b>bold</b> <img src="x"> <script>alert(1)</script> <!-- note -->',
        "[a](javascript:alert(1)) [b](/v1/models) ![c](data:image/png;base64,AAAA) [d](//a.test)",
        r"$\frac{a$ and $x^2^3$ and \(\left( a \right\)",
        "[1]: https://a.test/source",
    ],
)
def test_every_character_is_kept(text):
    assert text_of(rendered(text)).strip() == text
    assert not find(text, "math")


@pytest.mark.parametrize(
    ("text", "tag", "expected"),
    [
        ("*a*, (*b*) and _c_", "em", ["a", "b", "c"]),
        ("**2*3*4** and **A**pple, **x**/**y** and __two words__", "strong", ["2*3*4", "A", "x", "y", "two words"]),
        ("(*(a)*), **_b_** and End. _c_", "em", ["(a)", "b", "c"]),
        ('("*a*") and *"b"* and "*(c)*"', "em", ["a", '"b"', "(c)"]),
        ("*see 2*3 here*", "em", ["see 2*3 here"]),
        ("这是**重点**内容**注意：**文字 **Note:**text", "strong", ["重点", "注意：", "Note:"]),
        ("**$HOME** and **$PATH**", "strong", ["$HOME", "$PATH"]),
        ("Set $HOME:\n- **$PATH**\n- $5", "li", ["$PATH", "$5"]),
        ("[](https://a.test)", "a", ["https://a.test"]),
        ("**__init__.py**", "strong", ["__init__.py"]),
        ("- a\n\t- b\n\t\t- c", "ul", ["abc", "bc", "c"]),
        ("text\n\n    a = 1\n\n    b = 2\n", "pre", ["a = 1\n\nb = 2\n"]),
        ("```console\n$ ls\nunfinished", "pre", ["$ ls\nunfinished"]),
        ("```sh\necho $a | tr `x|y` $b|$\n```", "pre", ["echo $a | tr `x|y` $b|$\n"]),
        ("a\r\n\r\nb\r\n", "p", ["a", "b"]),
        ("- cheap: $$\n- dear: $$\n", "li", ["cheap: $$", "dear: $$"]),
        ("|a|b|\n|-|-|\n|$\\|v\\|$|$P(A|B)$|\n|`x|y`|`x\\|y`|", "td", ["‖v‖", "P(A|B)", "x|y", "x|y"]),
        ("| a ($) | b ($) |\n|-|-|\n| $5 | $6 | extra |\n| $ | $ |", "td", ["$5", "$6 | extra", "$", "$"]),
    ],
)
def test_structure(text, tag, expected):
    assert texts(text, tag) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"$\|v\|$, \(\|w\|\) and $ x^2 $", ["‖v‖", "‖w‖", "x2"]),
        (r"the $n$th, $a*b*c$ and $a_1 + b_2$", ["n", "a*b*c", "a1+b2"]),
        ("$$\na\n- b\n+ c\n$$", ["a−b+c"]),
        ("So:\n\\[\na\n- b\n=\nc\n\\] and more", ["a−b=c"]),
        ("So $$a\n- b\n+ c$$ holds", ["a−b+c"]),
        ("So $a\n- b\n+ c$ holds", ["a−b+c"]),
        (r"$\begin{matrix}1\\[2pt]2\end{matrix}$", ["12"]),
        ("So \\(a\n- b\\) holds", ["a−b"]),
        ("> $$\n> a\n> - b\n> $$", ["a−b"]),
        ("1. Step\n   $$\n   a\n\n   - b\n   $$\n2. Next", ["a−b"]),
        ("\\begin{align}\na &= b\\\\\n- c &= d\n\\end{align}", ["a=b−c=d"]),
        (r"$$\begin{aligned}a&=b\\&=c\end{aligned}$$ \[x = 1\] \[1\]", ["a=b=c", "x=1"]),
        (r"$$a \text{if $x$}$$", ["aif\xa0$x$"]),
        (r"\( is open, and \(a\) is not", ["a"]),
        (r"$50% + \text{5\% <b>}$", ["50%+5%\xa0<b>"]),
        (r"$\mathbf{Ax} \mathbb{RN} \boldsymbol{\alpha} \mathcal{L}$", ["𝐀𝐱ℝℕ𝜶ℒ"]),
    ],
)
def test_formulas(text, expected):
    assert [re.sub("∗", "*", formula) for formula in texts(text, "math")] == expected
    assert "more" not in text or text_of(rendered(text)).endswith("and more")


def test_a_formula_brings_no_link_class_or_style():
    nodes = rendered(r"$\href{javascript:alert(1)}{a} \style{position:fixed}{b} \class{problem}{c} \text{<img src=x>}$")
    (math,) = [node for node in walk(nodes) if node[0] == "math"]
    assert {name for node in walk([math]) for name in node[1]} == {"display"}
    assert {node[0] for node in walk([math])} == {"math", "mrow", "mi", "mtext"}


def test_links_tasks_and_numbers():
    links = find("[a](https://a.test/x_(y)) https://a.test/z_(w). ![b](https://a.test/b.png)", "a")
    assert [link[1]["href"] for link in links] == [
        "https://a.test/x_(y)",
        "https://a.test/z_(w)",
        "https://a.test/b.png",
    ]
    assert ["checked" in box[1] for box in find("- [x] done\n- [ ] to do", "input")] == [True, False]
    assert [item[1]["value"] for item in find("2020. a\n2023. b", "li")] == ["2020", "2023"]


def test_code_is_highlighted():
    spans = find('```python\ndef f():\n    return "a"  # note\n```', "span")
    classes = {text_of([span]): span[1]["class"] for span in spans}
    assert classes.items() >= {"def": "keyword", "f": "identifier", "a": "string", "# note": "comment"}.items()


@pytest.mark.parametrize("unit", ["> ", "- ", "*a ", "[", "`` `", "_a", "[a](", "$", "\\(", "$$\n", "{"])
def test_deep_and_unclosed_markdown_is_shown_whole(unit):
    assert text_of(rendered(unit * 2000 + "the end")).endswith("the end")


def test_ordinary_text_has_commonmarks_structure():
    text = "# One\n\n*a* **b** `c`\n\n---\n\n1. x\n\n   > y\n\n2. z\n\n   - p\n\n   - q\n\n|a|b|\n|-|-|\n|~~c~~|d|"
    expected = MarkdownIt("js-default").render(text)
    assert [node[0] for node in walk(rendered(text)) if node[0] != "div"] == re.findall(r"<(\w+)", expected)
    assert text_of(rendered(text)) == html.unescape(re.sub(r"<.*?>|\n", "", expected))


def streamed(text, sizes):
    """The document as the page puts it together, and the longest tail that it sent."""
    document = []
    tail = Tail(text="")
    longest = 0
    while text:
        size = next(sizes)
        tail = msgspec.structs.replace(tail, text=tail.text + text[:size])
        text = text[size:]
        longest = max(longest, len(tail.text))
        answer = render(tail)
        graft(document, answer["nodes"], tail.path)
        tail = answer["tail"]
    return document, longest


def graft(children, nodes, path):
    index, *deeper = path
    if deeper:
        graft(children[index][2], nodes[0][2], deeper)
        children[index + 1 :] = nodes[1:]
    else:
        children[index:] = nodes


BLOCKS = [
    *RICH_TEXT.split("\n\n\n"),
    "plain\nlines\nof text",
    "Title\n=====",
    "- a\n- b\n\t- c\n\t- d\n\t- e\n- f\n- g",
    "1. a\n\n   b\n\n   ```py\n   x = '''\n   if\n   y\n   '''\n   z = 1\n   w = 2\n   ```\n\n   c\n2. d\n3. e",
    "- - a\n  - b\n  - c\n  - d\n- ```\n  x\n  y\n  z\n  w\n  ```",
    "> a\n>\n> - b\n> - c\n> - d\n>\n> ```\n> x\n>\n> y\n> z\n> w\n> ```",
    "text\n| a | b |\n|:-|-:|\n| 1 | 2 |\n| 3 | 4 |\n| 5 | 6 |\n| 7 | 8 |\n| 9 | 0 |",
    "    a\n    b\n\n    c\n    d\n    e",
    "$$\na\n- b\n+ c\n- d\n- e\n$$",
    "\\[\na\n\n- b\n\n+ c\n\n- d\n\\]",
    "- [x] a\n- [ ] b\n\n  c\n\n  d\n\n  e\n- [x] f",
]


@pytest.mark.parametrize("seed", range(25))
def test_streaming_gives_the_same_as_rendering_whole(seed):
    rng = random.Random(seed)
    text = "\n\n".join(rng.choices(BLOCKS, k=6)).replace("\n", rng.choice(["\n", "\n", "\r\n"]))
    document, _ = streamed(text, iter(lambda: rng.randint(1, 20), None))
    assert json.dumps(document, indent=1) == json.dumps(rendered(text), indent=1)


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "A paragraph.\n\n"),
        ("```python\n", "x = f(1)  # a comment\n"),
        ("```js\n", "// a comment\n"),
        ("```c\n", "// a comment\n"),
        ("", "    indented()\n"),
        ("", "1. An item\n"),
        ("- Outer\n", "  - Inner\n"),
        ("1. Outer\n   ```\n", "   code\n"),
        ("", "> Quoted.\n>\n"),
        ("|a|b|\n|-|-|\n", "|1|2|\n"),
    ],
)
def test_the_tail_stays_short_inside_a_long_block(opening, unit):
    text = opening + unit * 200
    document, longest = streamed(text, iter(lambda: 30, None))
    assert longest < 150
    assert document == rendered(text)
