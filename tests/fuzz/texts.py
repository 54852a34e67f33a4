"""What people and models write: Modelfiles, templates, grammars, schemas, questions, batches and replies."""

import json
from functools import cache
from pathlib import Path

import puna
from fuzz.case import SETTINGS, refusable, target
from fuzz.mutations import as_json, mutated, mutated_text, with_some
from puna import gotemplate, store
from puna.batch.requests import Requests
from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions
from puna.chat.renderers import RENDERERS
from puna.chat.worker import Renderer

GO_TEMPLATE = """{{- /* tools first */ -}}{{ if .Tools }}{{ range .Tools }}{{ json .Function }}{{ end }}{{ end }}
{{- range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>{"name": {{ printf "%q" .Function.Name }}, "arguments":
{{- .Function.Arguments }}}</tool_call>{{ end }}{{ else if and .Content (not $.Think) }}{{ .Content | print }}{{ end }}
{{- with index $.Messages 0 }}{{ if lt 9 $i }}{{ break }}{{ end }}{{ end }}<|im_end|>
{{ if $last }}<|im_start|>assistant{{ end }}{{ end }}"""
GO_WORDS = "{{ }} {{- -}} {{end}} {{else}} if range with define template $ $x := = . ( ) | nil 1.5 0x1 'a' ` or len"
MODELFILE = f'''# A comment
FROM chat.gguf
PARAMETER temperature 0.5
PARAMETER num_ctx 512
PARAMETER top_k 3
PARAMETER stop "<|im_end|>"
SYSTEM """Be
brief."""
TEMPLATE """{GO_TEMPLATE}"""
MESSAGE user Hi
MESSAGE assistant "Hello"
LICENSE MIT
REQUIRES 0.1.0
'''
MODELFILE_WORDS = ["\nFROM ", "\nADAPTER chat.gguf\n", "\nDRAFT chat.gguf\n", "\nRENDERER ", "\nPARSER ", '"""', "#"]
MODELFILE_WORDS += [f"\nPARAMETER {name} 1\n" for name in ("seed", "num_thread", "num_predict", "mirostat", "tfs_z")]
GRAMMAR = r"""# A comment
root ::= item ("," ws item){0,3} <|im_end|>? !<[2]>
item ::= [a-z\x41é]+ | "\"" [^"\\\n]{2,} "\"" | "(" root ")" | number .
number ::= "-"? [0-9]{1,4} ("." [0-9]*)?
ws ::= | " " ws
"""
GRAMMAR_WORDS = r"root item ::= | ( ) [ ] [^ * + ? {2} {0} {99999} \u0000 \ud800 \U0010FFFF <[1]> ! - \nx::=x # ()"
REGEX = r"(?i:ab|c)+\d{2,4}[^a-z\s]?(?P<x>\w|é)*\.\p{L}$"
REGEX_WORDS = r"( ) [ ] | * + ? {2} {99999} ^ $ \b \1 (?= (?x) (?-u) \xff / \/ \ [[:alpha:]] && \p{Greek} #"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city"],
}
KEYWORDS = {
    "type": ["string", "number", "array", "object", "null"],
    "enum": ["a", 1.5, None, {"b": [1]}],
    "const": "a",
    "$ref": "#/$defs/node",
    "anyOf": [{"type": "string"}, {"$ref": "#"}],
    "oneOf": [{"type": "null"}, {"type": "integer"}],
    "allOf": [{"minimum": 1}, {"$ref": "#/properties/city"}],
    "items": {"type": "boolean"},
    "prefixItems": [{"const": 1}, True],
    "properties": {"a": {"type": "string"}},
    "patternProperties": {"^x": {"type": "integer"}},
    "additionalProperties": False,
    "required": ["a"],
    "pattern": r"^\d{2}$",
    "format": "date",
    "nullable": True,
    "$id": "a",
    "x-guidance": {"whitespace_flexible": True},
    "minimum": 0.5,
    "exclusiveMaximum": 9,
    "multipleOf": 3,
    **{f"{end}{what}": 2 for end in ("min", "max") for what in ("Length", "Items", "Properties")},
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "é", "days": 2}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "None"},
]
_QUESTION = {"question": "Why?", "choices": ["Air", 2], "answer": "A"}
TABLE = 'Title\nquestion,A,B,C,answer\n"Why, then?",Air,"a ""b""",,A\nHow?,1,2,3,b\n'


@cache
def chat_model(seeds):
    return puna.load(seeds / "chat.gguf", **SETTINGS)


def some_schema(case):
    defined = {"$defs": {"node": with_some(case, {}, KEYWORDS)}}
    days = with_some(case, case.choice([{}, *({"type": name} for name in KEYWORDS["type"])]), KEYWORDS)
    return case.choice([days, SCHEMA | {"properties": SCHEMA["properties"] | {"days": days}}]) | defined


def saved(text):
    Path("file").write_text(text, encoding="utf-8", errors="surrogatepass")
    return Path("file")


@target
def modelfile(case):
    short = MODELFILE.replace(GO_TEMPLATE, "{{ .Prompt }}")
    case.note(text := mutated_text(case, short, MODELFILE_WORDS))
    Path("chat.gguf").symlink_to(case.seeds / "chat.gguf")
    text = text.encode(errors="replace").decode()  # as it was read from a file
    store.show(store.create_from_modelfile("made", text, Path.cwd())).plain()
    puna.fit("made")


@target
def go_template(case):
    case.note(text := mutated_text(case, GO_TEMPLATE, [f" {word} " for word in GO_WORDS.split()]))
    try:
        gotemplate.parse(text)
    except gotemplate.TemplateError as error:
        raise puna.RequestError(error) from error
    # As in the template's own process, which reports whatever an expression raises.
    Renderer(gotemplate.MARK + text).answer({"messages": MESSAGES[::2], "tools": [TOOL]}, "", 1 << 20)


@target
def chat_template(case):
    """Whatever a template writes, its syntax is found or done without."""
    text = RENDERERS[case.choice(sorted(RENDERERS))].template()
    words = text.split("'")  # every other one is a text that it writes
    for at in case.choices(range(1, len(words), 2), k=3):
        words[at] = case.choice(["", words[case.randrange(1, len(words), 2)], mutated_text(case, words[at])])
    case.note(text := "'".join(words) if case.random() < 0.8 else mutated_text(case, text))
    with puna.load(case.seeds / "chat.gguf", chat_template=text, **SETTINGS) as model:
        for options in ({}, {"tools": [TOOL], "tool_choice": "required"}, {"reasoning": True, "reasoning_budget": 1}):
            with refusable():
                model.chat(MESSAGES, max_tokens=12, seed=0, **options)


def _constrained(case, **constraint):
    case.note(constraint)
    return chat_model(case.seeds).generate("Why?", max_tokens=24, seed=0, temperature=2, top_k=0, **constraint)


@target
def gbnf(case):
    _constrained(case, grammar=mutated_text(case, GRAMMAR, GRAMMAR_WORDS.replace(r"\n", "\n").split(" ")))


@target
def regex(case):
    _constrained(case, regex=mutated_text(case, REGEX, REGEX_WORDS.split()))


@target
def schema(case):
    given = some_schema(case)
    reply = _constrained(case, schema=mutated(case, given) if case.random() < 0.8 else given)
    if reply.finish_reason == "stop":
        json.loads(reply.text)


@cache
def chat_format(seeds, name):
    return ChatFormat(ChatTemplate(RENDERERS[name].template(), chat_model(seeds).tokenizer))


@target
def tools(case):
    """Each syntax of calls has a grammar of its own for their arguments."""
    name = case.choice(sorted(RENDERERS))
    parameters = some_schema(case)
    function = TOOL["function"] | {"parameters": parameters, "strict": case.random() < 0.5}
    given = {"tools": [function], "messages": MESSAGES}
    given |= {(key := case.choice(["tools", "tools", "messages"])): mutated(case, given[key])}
    case.note(name, given[key])
    chat_format(case.seeds, name).exchange(given["messages"], ChatOptions(tools=given["tools"]))


@cache
def exchange(seeds, name):
    """And a reply to it that reasons, speaks and calls."""
    chat = chat_format(seeds, name)
    options = ChatOptions(tools=[TOOL], reasoning=True)
    written = chat.prompt(MESSAGES[1:3], options).text
    return chat.exchange(MESSAGES[1:2], options), written.rpartition("Rain?")[2].partition("assistant")[2] or written


@target
def reply(case):
    name = case.choice(sorted(RENDERERS))
    asked, sound = exchange(case.seeds, name)
    case.note(name, text := mutated_text(case, sound, [*"{}[]<>\"',:=", "\\u", "\\ud800", "1e", "-", "True"]))
    text = text.encode(errors="replace").decode()
    step = case.choice([1, 2, 7])
    whole, streamed = (
        read(asked.parser(), pieces) for pieces in ([text], [text[i : i + step] for i in range(0, len(text), step)])
    )
    assert whole == streamed, "a reply depends on how it is cut"


def read(parser, pieces):
    deltas = [*map(parser.feed, pieces), parser.feed("", ended=True)]
    calls = puna.ToolCall.gather([call for delta in deltas for call in delta.calls])
    texts = ["".join(getattr(delta, part) for delta in deltas) for part in ("reasoning", "text")]
    return texts, [(call.name, as_json(call.arguments)) for call in calls]


@target
def choices(case):
    rows = mutated(case, [_QUESTION, _QUESTION])
    text = case.choice([mutated_text(case, TABLE, [*',;\t"\r']), as_json(rows), as_json(mutated(case, _QUESTION))])
    case.note(text)
    puna.evaluate(chat_model(case.seeds), saved(text))


@target
def batch(case):
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"model": "m", "stream": False}}
    case.note(text := mutated_text(case, as_json(line)) if case.random() < 0.5 else as_json(mutated(case, line)))
    for request in Requests(saved(f"{text}\n{as_json(line)}\n"), None):
        assert request.problem or json.loads(request.body)["model"], "a request has no model"
