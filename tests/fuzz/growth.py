"""Work that grows faster than its input. This target is timed, so it is no part of the test suite."""

import time
from functools import cache

import puna
from fuzz import texts
from fuzz.case import refusable, target
from fuzz.models import TEXT
from fuzz.mutations import parts_of
from puna import gotemplate
from puna.chat.format import ChatOptions
from puna.chat.renderers import RENDERERS
from puna.chat.worker import Renderer
from puna.store import modelfile
from puna.text.grammar.constraint import Constraint
from puna.workshop.evaluate import questions

_SMALL = 8000  # characters
_FACTOR = 10
_MOST_GROWTH = 3 * _FACTOR
_NOISE = 0.25  # seconds


def _stretched(case, text):
    """For each size, the text with one part of it repeated."""
    parts = parts_of(text)
    start = case.randrange(len(parts))
    stop = start + case.choice([1, 1, 2, 3, 5, 8, 20])
    before, stretch, after = ("".join(some) for some in (parts[:start], parts[start:stop], parts[stop:]))
    after = after if case.random() < 0.7 else ""
    case.note(before[-30:], stretch, after[:30])
    return lambda size: before + stretch * (size // len(stretch)) + after


@cache
def _tokenizer(path):
    return puna.load_tokenizer(path)


def _of_a_text(case):
    model = texts.chat_model(case.seeds)
    name = case.choice(sorted(RENDERERS))
    tokenizer = _tokenizer(case.seed_file("models/*"))

    def read_reply(text):
        texts.read(texts.exchange(case.seeds, name)[0].parser(), [text[i : i + 4] for i in range(0, len(text), 4)])

    seed, use = case.choice(
        [
            (texts.MODELFILE, modelfile.parse),
            (texts.GO_TEMPLATE, lambda text: Renderer(gotemplate.MARK + text).answer({"messages": []}, "", 1 << 20)),
            (texts.GRAMMAR, lambda text: Constraint(model.tokenizer, grammar=text)),
            (texts.REGEX, lambda text: Constraint(model.tokenizer, regex=text)),
            (texts.TABLE, lambda text: questions.parse(questions.rows_of(texts.saved(text)), None)),
            (TEXT, lambda text: tokenizer.detokenize(tokenizer.tokenize(text, parse_special=True))),
            (TEXT + "<think></think><|im_start|>", model.chat_tokens),
            *[(texts.exchange(case.seeds, name)[1], read_reply)] * 4,
        ]
    )
    make = _stretched(case, seed)
    return lambda size: use(make(size))


def _of_a_list(case):
    name = case.choice(sorted(RENDERERS))
    model = texts.chat_model(case.seeds)
    chat = texts.chat_format(case.seeds, name)
    question = texts.MESSAGES[1:2]
    called = texts.MESSAGES[2]

    def with_tools(tools):
        chat.exchange(question, ChatOptions(tools=tools))

    def with_messages(messages):
        chat.exchange([*messages, *question], ChatOptions(tools=[texts.TOOL]))

    def with_schema(schema):
        with_tools([{"name": "a", "parameters": {"type": "object", **schema}}])
        Constraint(model.tokenizer, schema=schema)

    def with_grammar(rules):
        Constraint(model.tokenizer, grammar="\n".join(rules))

    uses = {
        "tools": lambda names: with_tools([{"name": x, "parameters": texts.SCHEMA} for x in names[::4]]),
        "turns": lambda names: with_messages(texts.MESSAGES[1:] * (len(names) // 4)),
        "systems": lambda names: with_messages([{"role": "system", "content": x} for x in names]),
        "users": lambda names: with_messages([{"role": "user", "content": x} for x in names]),
        "calls": lambda names: with_messages([*question, called | {"tool_calls": [texts.CALL] * len(names)}]),
        "properties": lambda names: with_schema({"properties": {x: {"type": "string"} for x in names}}),
        "required": lambda names: with_schema({"properties": {x: {"const": x} for x in names}, "required": names}),
        "enum": lambda names: with_schema({"properties": {"a": {"enum": names}}}),
        "anyOf": lambda names: with_schema({"properties": {"a": {"anyOf": [{"const": x} for x in names]}}}),
        "oneOf": lambda names: with_schema({"properties": {"a": {"oneOf": [{"const": x} for x in names]}}}),
        "references": lambda names: with_schema(
            {"properties": {x: {"$ref": f"#/$defs/{x}"} for x in names}, "$defs": dict.fromkeys(names, texts.SCHEMA)}
        ),
        "rules": lambda names: with_grammar([f'{x} ::= "{x}" | {y}' for x, y in zip(["root", *names], [*names, '""'])]),
        "choices": lambda names: with_grammar([f"root ::= {' | '.join(names)}", *(f'{x} ::= "{x}"+' for x in names)]),
    }
    case.note(name, kind := case.choice(list(uses)))
    return lambda size: uses[kind]([f"n{number}" for number in range(size // 40)])


@target
def growth(case):
    use = (_of_a_text if case.random() < 0.85 else _of_a_list)(case)
    seconds = []
    for size in (_SMALL // _FACTOR, _SMALL, _SMALL * _FACTOR):  # the first only warms up
        began = time.process_time()
        with refusable():
            use(size)
        seconds.append(time.process_time() - began)
    assert seconds[2] < _MOST_GROWTH * seconds[1] + _NOISE, f"it took {seconds[1]:.2f} s, and then {seconds[2]:.2f} s"
