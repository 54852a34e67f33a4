import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import tiny

from puna import gotemplate, load_tokenizer
from puna.chat import ChatTemplate, sandbox
from puna.chat.format import ChatFormat, ChatOptions
from puna.chat.renderers import stored_template
from puna.errors import ModelFileError
from puna.gguf import Metadata

CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"b": 2.0, "a": "é"}}}
PROPERTIES = {"b": {"description": "B.", "type": ["integer", "null"]}, "a": {"type": "string", "enum": ["x", "y"]}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"properties": PROPERTIES, "required": ["a"]}}
TOOLS = [{"type": "function", "function": FUNCTION}]
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U1"},
    {"role": "user", "content": "U2"},
    {"role": "assistant", "content": "A", "tool_calls": [CALL]},
    {"role": "tool", "content": "T", "tool_call_id": "1"},
    {"role": "user", "content": "U3"},
]
WORDS = '{{ }} - if else end range $x := , . .A ( ) | and 1 01 " ` /* */'
CASES = {
    "{{ if .System }}<{{ .System }}>{{ end }}[{{ .Prompt }}]{{ .Response }};": "<S>[U1\n\nU2]A;[U3]",
    "({{ .Prompt }})": "(U1\n\nU2)A(U3)",
    "{{ if .Prompt }}{{ .Prompt }}={{ .Response }}.{{ else }}x{{ end }}!": "U1\n\nU2=A.!U3=",
    "a {{- /* }} */ -}} b {{ len .Messages -}}\n c": "ab 5c",
    "{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ .Content }}{{ end }}{{ end }}": "U3",
    '{{ $n := 0 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "x" "tool" }}{{ $n = $i }}{{ end }}'
    "{{ end }}{{ $n }}": "3",
    "{{ $x := 1 }}{{ range .Messages }}{{ $x := 2 }}{{ end }}{{ $x }}": "1",
    '{{ range .Messages }}{{ if .ToolCalls }}{{ break }}{{ else if eq .Role "user" }}{{ continue }}'
    "{{ end }}.{{ end }}": ".",
    '{{ or "" (and .Messages "b") (index .Messages 9) }}{{ not 0 }}': "btrue",
    '{{ (index .Messages 0).Content | printf "%d\\t%q%s" 3 `\\` }}{{ print 1 2 "a" }}': '3\t"\\\\"S1 2a',
    "{{ range .Messages }}{{ with .ToolCalls }}{{ (index . 0).Function.Arguments }}{{ end }}{{ end }}": (
        '{"a":"é","b":2}'
    ),
    "{{ $_ := .Messages }}{{ range (index .Tools 0).Function.Parameters.Properties }}{{ .Type }}{{ .Enum }}"
    "{{ . | toTypeScriptType }};{{ end }}": "string[x y]string;[integer null][]number | null;",
    "{{ $_ := .Messages }}{{ .Tools }}": (
        '[{"type":"function","function":{"name":"add","description":"Adds.","parameters":{"type":"object",'
        '"required":["a"],"properties":{"a":{"type":"string","enum":["x","y"]},'
        '"b":{"type":["integer","null"],"description":"B."}}}}}]'
    ),
}


def render(source):
    return "".join(gotemplate.Template(source).generate({"messages": MESSAGES, "tools": TOOLS}))


@pytest.mark.parametrize(("source", "expected"), CASES.items())
def test_a_template_follows_gos_rules_with_ollamas_data(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        *(
            "{{",
            "{{ }}",
            "{{ end }}",
            "{{ $x }}",
            "{{ break }}",
            "{{ (1 }}",
            "{{ html . }}",
            '{{ "\\q" }}',
            "{{ . 1 }}",
        ),
        *("{{ if 1 }}" * 200, "{{ " + "(" * 200, "{{ 1" + " | not" * 200 + " }}"),
    ],
    ids=lambda source: source[:20],
)
def test_a_fault_is_named_with_its_line(source):
    with pytest.raises(gotemplate.TemplateError, match="line 2"):
        gotemplate.parse("\n" + source)


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=12))
def test_any_source_is_parsed_or_refused(words):
    try:
        assert gotemplate.parse("{{ " + " ".join(words) + " }}x").nodes
    except gotemplate.TemplateError as error:
        assert "line 1" in str(error)


def test_replies_in_a_row_keep_all_their_reasoning():
    messages = [{"role": "assistant", "content": "A"}, {"role": "assistant", "content": "B", "thinking": "Hm."}]
    template = gotemplate.Template("{{ range .Messages }}{{ .Thinking }}|{{ .Content }}{{ end }}")
    assert "".join(template.generate({"messages": messages})) == "Hm.|A\n\nB"


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(tiny("llama").gguf)


def test_a_message_never_becomes_a_control_token(tokenizer):
    control = tokenizer.vocabulary.tokens[tokenizer.vocabulary.roles["eos"]]
    source = '{{ range .Messages }}{{ .Content }}{{ json . }}{{ printf "%q" .Content }}{{ end }}' + control
    prompt = ChatTemplate(gotemplate.MARK + source, tokenizer).prompt([{"role": "user", "content": control}])
    assert prompt.text.count(control) == 4 and prompt.tokens.count(tokenizer.vocabulary.roles["eos"]) == 1


@pytest.mark.parametrize(("body", "cause"), [("", "ran for more"), ("x" * 1000, "far more text")], ids=["time", "size"])
def test_time_and_size_are_bounded(tokenizer, monkeypatch, body, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 60 if body else 0.3)
    template = ChatTemplate(gotemplate.MARK + "{{ range 999999999999 }}" + body + "{{ end }}", tokenizer)
    with pytest.raises(ModelFileError, match=cause):
        template.prompt(MESSAGES)


def test_calls_are_learnt_from_a_go_template_and_reasoning_from_a_parser(tokenizer):
    """As in Ollama's library, tools are explained after the user's words, and the list of calls lacks its commas."""
    template = (
        '{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}{{ if and $.Tools (eq .Role "user") }}'
        "<|im_start|>Use {{ $.Tools }}{{ end }}{{ if .ToolCalls }}[CALLS] [{{ range .ToolCalls }}"
        '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}]{{ end }}<|im_end|>'
        "{{ end }}<|im_start|>assistant\n"
    )
    chat = ChatFormat(ChatTemplate(stored_template(template, "", "qwen3-thinking", Metadata({})), tokenizer))
    call = '{"name": "add", "arguments": {"a": "x"}}'
    parser = chat.exchange("Hi", ChatOptions(tools=TOOLS)).parser()
    reply = parser.feed(f"<think>Hm.</think>[CALLS] [{call}, {call}]", ended=True)
    assert (reply.reasoning, reply.text, [call.arguments for call in reply.tool_calls]) == ("Hm.", "", [{"a": "x"}] * 2)


def test_reasoning_is_read_if_only_the_files_own_template_knows_of_it(tokenizer):
    metadata = Metadata({"tokenizer.chat_template": "{{ messages[0].content.split('</think>')[-1] }}"})
    template = stored_template("{{ range .Messages }}{{ .Content }}<|im_end|>{{ end }}", "", "", metadata)
    parser = ChatFormat(ChatTemplate(template, tokenizer)).exchange("Hi", ChatOptions()).parser()
    reply = parser.feed("<think>Hm.</think>Hello.", ended=True)
    assert (reply.reasoning, reply.text) == ("Hm.", "Hello.")
