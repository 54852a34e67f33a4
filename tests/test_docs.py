"""The manual names only things that exist."""

import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path
from unicodedata import normalize

import click
import pytest
from markdown_it import MarkdownIt
from support.tiny import tiny

import puna
from puna.api.encoding import EmbedKeywords, RerankKeywords
from puna.cli import main
from puna.options import ChatKeywords, GenerateKeywords, LoadKeywords

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
# What follows the dot may also be a file's ending, or the name under which the chat page stores something.
MEMBER = re.compile(r"(?<![\w/.-])(puna|model|reply|piece)\.(?!gguf|safetensors|config|chats|\d)(\w+)")
# Flags of other programs that the prose names without their program.
FOREIGN = {
    "--no-escape",
    "--kl-divergence-base",
    "--exhaustive",
    "--tiny",
    "--seconds",
    "--only",
    "--python",
    "--machine",
    "--add",
    "--out",
    "--keep",
}


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or [] if child.type == kind]


def anchors(page):
    titles = [title.content for mark, title in zip(tokens(page), tokens(page)[1:]) if mark.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def our_code(page):
    """Each span and line of code. In a table that maps another program to puna, the first column is that program's."""
    found = []
    theirs = []
    for third, token in zip([None, None, *tokens(page)], tokens(page)):
        spans = [child.content for child in token.children or [] if child.type == "code_inline"]
        if token.type == "fence":
            found += [line.partition(" # ")[0] for line in token.content.splitlines()]
        elif page.name.startswith("from-") and third and third.type == "tr_open":
            theirs = spans
        elif page.name.startswith("from-") and re.match(r"\[?The same|Accepted", token.content):
            found += spans + [f"{span}=" if "python" in page.name else span for span in theirs]
        else:
            found += spans
    return found


@cache
def flags_of(verb):
    command = main.get_command(click.Context(main), verb)
    assert command, f"there is no `puna {verb}`"
    return {name for flag in command.get_params(click.Context(command)) for name in flag.opts + flag.secondary_opts}


@each_page
def test_links_lead_somewhere(page):
    for link in inline(page, "link_open") + inline(page, "image"):
        if "://" not in (address := link.attrs.get("href") or link.attrs["src"]):
            name, _, anchor = address.partition("#")
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), address


def test_every_page_is_in_the_readme():
    linked = {link.attrs["href"].partition("#")[0] for link in inline(ROOT / "README.md", "link_open")}
    assert PAGES.keys() - linked == {"README.md"}


@each_page
def test_commands_and_flags_exist(page):
    every_flag = {flag for verb in main.list_commands(click.Context(main)) for flag in flags_of(verb)}
    for code in our_code(page):
        if command := re.search(r"(?:^|[|&] )puna (?!state)([a-z]+)([^#]*)", code):
            assert set(FLAG.findall(command[2])) <= flags_of(command[1]), code
        elif code.startswith("--"):
            assert set(FLAG.findall(code)) <= every_flag | FOREIGN, code


@pytest.fixture(scope="module")
def model():
    with puna.load(tiny("llama").gguf) as loaded:
        yield loaded


@each_page
def test_python_names_and_keywords_exist(page, model):
    reply = model.generate("Hi", max_tokens=1)
    owners = {"puna": puna, "model": model, "reply": reply, "piece": next(model.stream("Hi", max_tokens=1))}
    members = [*(getattr(puna, name) for name in puna.__all__), *vars(puna.Model).values()]
    functions = [puna.Adapter, *filter(inspect.isfunction, members)]
    tables = (ChatKeywords, GenerateKeywords, LoadKeywords, EmbedKeywords, RerankKeywords)
    keywords = {name for table in tables for name in table.__annotations__}
    keywords |= {name for each in functions for name in inspect.signature(each).parameters}
    for code in our_code(page):
        for owner, name in MEMBER.findall(code):
            assert hasattr(owners[owner], name), code
        if re.match(r"(\w+ = )?(puna|model)\.", code) or (page.name.startswith("from-") and re.match(r"\w+=", code)):
            assert set(re.findall(r"(?:^|[(,] ?)([a-z_]+)=", code)) <= keywords, code


def test_environment_variables_are_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    listed = "".join(PAGES[name].read_text(encoding="utf-8") for name in ("docs/cli.md", "docs/from-ollama.md"))
    assert set(re.findall(r"\bPUNA_[A-Z_]+", listed)) == set(re.findall(r'"(PUNA_[A-Z_]+)"', source))
    assert all(name in listed for name in re.findall(r'"(OLLAMA_[A-Z_]+)"', source))


# How each row of the tables of sizes begins, and the constants that it states.
LIMITS = {
    "Sequences": ["graph.step:MAX_RUNS"],
    "`n`, `logprobs`": ["options.generation:MAX_TOP"],
    "`tools`": ["chat.tools:MAX_TOOLS"],
    "A schema, ": ["text.grammar.lark:MAX_SOURCE"],
    "A regular expression's": ["text.grammar.lark:MAX_OPERATORS"],
    "A schema's width": ["text.grammar.widths:MAX_KEYS", "text.grammar.widths:MAX_PATTERNS"],
    "A schema's depth": ["text.grammar.tree:MAX_DEPTH"],
    "A GBNF grammar's": ["text.grammar.gbnf:MAX_NESTING", "text.grammar.terminals:MAX_DEPTH"],
    "An image": ["media.images:MOST_BYTES", "media.images:MOST_PIXELS", "media.images:MOST_ASPECT"],
    "Images": ["api.images:MOST_IMAGES", "api.encoding:MOST_IMAGE_TOKENS"],
    "Adapters": ["api.adapters:MAX_ADAPTERS"],
    "A template": ["chat.template:MAX_SOURCE", "gotemplate.syntax:MAX_DEPTH"],
    "Messages, tools": ["chat.template:MAX_REQUEST", "chat.messages:MAX_DEPTH"],
    "Its output": ["chat.sandbox:MAX_OWN_TEXT", "chat.sandbox:MAX_GROWTH"],
    "One rendering": ["chat.sandbox:MAX_SECONDS", "chat.sandbox:MAX_MEMORY"],
    "A body": ["server.bodies:MAX_BODY"],
    "Choices": ["server.request_context:MAX_CHOICES"],
    "Texts to embed": ["server.dialects.embeddings:MAX_TEXTS"],
    "A client's lag": ["server.streams:MAX_UNREAD", "server.streams:PATIENCE"],
    "Piped input": ["files:MAX_TEXT"],
    "A Modelfile": ["store.manifest:MAX_TEXT", "store.manifest:MAX_LAYERS"],
    "A GGUF header": [f"gguf.header:MAX_{name}" for name in ("BYTES", "STRINGS", "ENTRIES", "NESTING")],
    "A token": ["text.vocabulary:MAX_TOKEN_LENGTH"],
}
UNITS = {"": 1, " million": 10**6, " MiB": 2**20, " GiB": 2**30}


@pytest.mark.parametrize("start", LIMITS)
def test_the_stated_limits_are_the_real_ones(start):
    sizes = PAGES["docs/limits.md"].read_text(encoding="utf-8").partition("## Sizes")[2]
    (row,) = [line for line in sizes.splitlines() if line.startswith(f"| {start}")]
    stated = {int(n.replace(",", "")) * UNITS[unit] for n, unit in re.findall(r"(\d[\d,]*)( million| [MG]iB|)", row)}
    stated |= {2 ** int(normalize("NFKC", power)) for power in re.findall("2([⁰¹²³⁴-⁹]+)", row)}
    assert {pkgutil.resolve_name(f"puna.{name}") for name in LIMITS[start]} <= stated
