"""The chat template of a stored model, which may carry a Go template or only name Ollama's renderer or parser."""

from collections.abc import Collection
from dataclasses import replace

from puna import gotemplate
from puna.chat.named import NAMED
from puna.chat.styles import Style, ToolStyle
from puna.errors import UnsupportedError
from puna.gguf import Metadata

_PASSED_THROUGH = "{{ .Prompt }}"  # what Ollama writes for a model that has no template
_VALUE = "(value if value is string else value | tojson)"
_TAGS = "<think>{}</think>"

_QWEN_JSON = ToolStyle(
    listing=(
        "# Tools\n\n<tools>\n{}</tools>\n\nTo call a function, write its name and arguments as a JSON object between "
        'these tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    ),
    lead="\n",
    call=r"'<tool_call>\n' + {'name': call.name, 'arguments': call.arguments} | tojson + '\n</tool_call>'",
    between="\n",
    results="<|im_start|>user{}<|im_end|>\n",
    result=r"'\n<tool_response>\n' + message.content + '\n</tool_response>'",
)
_QWEN_XML = replace(
    _QWEN_JSON,
    listing=(
        "# Tools\n\n<tools>\n{}</tools>\n\nTo call a function, write this and nothing after it:\n<tool_call>\n"
        "<function=function_name>\n<parameter=parameter_name>\nvalue\n</parameter>\n</function>\n</tool_call>"
    ),
    lead="\n\n",
    call=r"'<tool_call>\n<function=' + call.name + '>\n' + arguments + '</function>\n</tool_call>'",
    pair=rf"'<parameter=' + key + '>\n' + {_VALUE} + '\n</parameter>\n'",
)
_QWEN_CODER = replace(
    _QWEN_XML,
    definition="described(tool.function)",
    results="<|im_start|>user{}\n<|im_end|>\n",
    macros=(
        "{% macro tags(fields, apart=()) %}{% for key, value in fields.items() if key not in apart %}"
        rf"{{{{ '<' + key + '>' + {_VALUE} + '</' + key + '>\n' }}}}{{% endfor %}}{{% endmacro %}}"
        r"{% macro described(function) %}{{ '<function>\n' + tags(function, ['parameters']) + '<parameters>\n' }}"
        "{% for name, schema in (function.parameters.properties or {}).items() %}"
        r"{{ '<parameter>\n' + tags({'name': name}) + (tags(schema) if schema is mapping else '') + '</parameter>\n' }}"
        r"{% endfor %}{{ tags(function.parameters, ['type', 'properties']) + '</parameters>\n</function>\n' }}"
        "{% endmacro %}"
    ),
)
_CHATML = NAMED["chatml"]
_QWEN = replace(
    _CHATML,
    thinking="<think>\n",
    not_thinking="<think>\n\n</think>\n\n",
    thought="<think>\n{}\n</think>\n\n",
    tools=_QWEN_XML,
)
_QWEN35 = replace(_QWEN, trims=True, empty_thoughts=True, tools=replace(_QWEN_XML, listed_first=True))
_NEMOTRON = replace(
    _QWEN,
    always_system=True,
    not_thinking="<think></think>",
    no_thought="<think></think>",
    thought="<think>\n{}\n</think>\n",
    tools=replace(_QWEN_XML, lead="", calls="\n{}\n", results="<|im_start|>user{}\n<|im_end|>\n"),
)

_OLMO_TOOLS = ToolStyle(
    listing="<functions>[{}]</functions>",
    definition="tool | tojson + ('' if loop.last else ', ')",
    calls="<function_calls>{}</function_calls>",
    call="call.name + '(' + arguments + ')'",
    between="\n",
    pair="key + '=' + value | tojson",
    comma=", ",
    result=r"'<|im_start|>environment\n' + message.content + '<|im_end|>\n'",
)
_OLMO_THINK = replace(_CHATML, thinking="<think>", not_thinking="<think>")
_LFM2 = replace(
    _CHATML,
    begin="<|startoftext|>",
    tools=replace(
        _OLMO_TOOLS,
        listing="List of tools: <|tool_list_start|>[{}]<|tool_list_end|>",
        definition="tool.function | tojson + ('' if loop.last else ', ')",
        calls="<|tool_call_start|>[{}]<|tool_call_end|>",
        between=",",
        comma=",",
        result=r"'<|im_start|>tool\n<|tool_response_start|>' + message.content + '<|tool_response_end|><|im_end|>\n'",
    ),
)


def _gemma_tools(quote: str, definition: str, call: str, result: str) -> ToolStyle:
    """Gemma writes JSON with bare keys, and a token for its quotes. A schema's types are in capitals."""

    def wrapped(form: str, expression: str) -> str:
        return "'" + form.replace("{}", f"' + {expression} + '") + "'"

    macros = (
        "{% macro spelled(value, is_schema=false) %}{% if value is mapping %}{{ '{' }}"
        "{% for key, inner in value | dictsort "
        "if inner or not is_schema or key not in ('properties', 'required') %}"
        "{% set shown = inner | upper if is_schema and key == 'type' and inner is string else inner %}"
        "{{ ('' if loop.first else ',') + key + ':' + spelled(shown, is_schema) }}{% endfor %}{{ '}' }}"
        "{% elif value is string %}QUOTE{{ value }}QUOTE{% elif value is iterable %}[{% for inner in value %}"
        "{{ ('' if loop.first else ',') + spelled(inner, is_schema) }}{% endfor %}]"
        "{% else %}{{ value | tojson }}{% endif %}"
        "{% endmacro %}"
    )
    described = "{'description': tool.function.description or '', 'parameters': tool.function.parameters or {}}"
    return ToolStyle(
        macros=macros.replace("QUOTE", quote),
        listing="{}",
        definition=wrapped(definition, f"'declaration:' + tool.function.name + spelled({described}, true)"),
        call=wrapped(call, "'call:' + call.name + spelled(call.arguments)"),
        result=wrapped(result, "'response:' + (message.name or '') + spelled({'value': message.content})"),
        gap="",
        within_turn=True,
        reopens=False,
    )


_GEMMA4 = Style(
    begin="<bos>",
    user="<|turn>user\n{}<turn|>\n",
    assistant="<|turn>model\n{}<turn|>\n",
    system="<|turn>system\n{}<turn|>\n",
    switch="<|think|>\n",
    thinks=False,
    thought="<|channel>thought\n{}\n<channel|>",
    trims=True,
    tools=replace(
        _gemma_tools('<|"|>', "<|tool>{}<tool|>", "<|tool_call>{}<tool_call|>", "<|tool_response>{}<tool_response|>"),
        thinking="<|channel>thought\n",
    ),
)
_FUNCTION_GEMMA = Style(
    begin="<bos>",
    user="<start_of_turn>user\n{}<end_of_turn>\n",
    assistant="<start_of_turn>model\n{}<end_of_turn>\n",
    system="<start_of_turn>developer\n{}<end_of_turn>\n",
    tools=_gemma_tools(
        "<escape>",
        *(f"<start_function_{part}>{{}}<end_function_{part}>" for part in ("declaration", "call", "response")),
    ),
)

_DEEPSEEK = Style(
    begin="<｜begin▁of▁sentence｜>",
    user="<｜User｜>{}",
    assistant="<｜Assistant｜>{}<｜end▁of▁sentence｜>",
    system="{}",
    thinks=False,
)
_DEEPSEEK_TOOLS = ToolStyle(
    listing="## Tools\n{}",
    calls="<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
    call="'<｜tool▁call▁begin｜>' + call.name + '<｜tool▁sep｜>' + call.arguments | tojson + '<｜tool▁call▁end｜>'",
    result="'<｜tool▁output▁begin｜>' + message.content + '<｜tool▁output▁end｜>'",
    reopens=False,
)

_GLM_TOOLS = ToolStyle(
    listing="# Tools\n\n<tools>\n{}</tools>",
    call="'<tool_call>' + call.name + arguments + '</tool_call>'",
    pair=f"'<arg_key>' + key + '</arg_key><arg_value>' + {_VALUE} + '</arg_value>'",
    results="<|observation|>{}",
    result="'<tool_response>' + message.content + '</tool_response>'",
)
_GLM = Style(
    begin="[gMASK]<sop>",
    user="<|user|>{}",
    assistant="<|assistant|>{}",
    system="<|system|>{}",
    thinking="<think>",
    not_thinking="</think>",
    thought=_TAGS,
    no_thought="</think>",
    keeps_thoughts=True,
    tools=_GLM_TOOLS,
)
_GLM_OCR = replace(
    _GLM,
    user="<|user|>\n{}",
    assistant="<|assistant|>\n{}\n",
    system="<|system|>\n{}\n",
    text="\n{}",
    thinking="",
    not_thinking="<think></think>\n",
    no_thought="<think></think>",
)
_POOLSIDE = replace(
    _GLM,
    begin="〈|EOS|〉",
    user="<user>{}</user>\n",
    assistant="<assistant>{}</assistant>\n",
    system="<system>{}</system>\n",
    thinks=False,
    tools=replace(
        _GLM_TOOLS,
        listing="### Tools\n\n<available_tools>\n{}</available_tools>",
        results="{}",
        result=rf"{_GLM_TOOLS.result} + '\n'",
    ),
)
_LAGUNA = replace(
    _POOLSIDE,
    user="<user>\n{}\n</user>\n",
    assistant="<assistant>\n{}</assistant>\n",
    system="<system>\n\n{}\n</system>\n",
    text="{}\n",
    thought="<think>\n{}\n</think>\n",
    no_thought="</think>\n",
    tools=ToolStyle(
        listing="### Tools\n\n<available_tools>\n{}</available_tools>",
        call=r"'<tool_call>' + call.name + '\n' + arguments + '</tool_call>\n'",
        pair=rf"'<arg_key>' + key + '</arg_key>\n<arg_value>' + {_VALUE} + '</arg_value>\n'",
        result=r"'<tool_response>\n' + message.content + '\n</tool_response>\n'",
    ),
)

_COHERE = Style(
    user="<|START_OF_TURN_TOKEN|><|USER_TOKEN|><|START_TEXT|>{}<|END_TEXT|><|END_OF_TURN_TOKEN|>",
    assistant="<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
    system="<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|><|START_TEXT|>{}<|END_TEXT|><|END_OF_TURN_TOKEN|>",
    text="<|START_TEXT|>{}<|END_TEXT|>",
    thinking="<|START_THINKING|>",
    not_thinking="<|START_THINKING|><|END_THINKING|>",
    thought="<|START_THINKING|>{}<|END_THINKING|>",
    keeps_thoughts=True,
)
_GLIMMER = Style(
    begin="<|begin_of_text|>",
    user="<|start|>user<|message|>{}<|eot|>",
    assistant="<|start|>assistant{}<|eot|>",
    system='<|start|>system<|message|>{}\n\nReasoning strength: high.\n\n# Valid recipients: "self", "user".<|eot|>',
    always_system=True,
    text=" to=user<|message|>{}",
    thought=" to=self<|message|>{}<|eom|><|start|>assistant",
    keeps_thoughts=True,
)

# For files without a template of their own.
RENDERERS = {
    "qwen3-vl-instruct": replace(_CHATML, tools=_QWEN_JSON),
    "qwen3-vl-thinking": replace(_QWEN, tools=_QWEN_JSON),
    "qwen3-coder": replace(_CHATML, tools=_QWEN_CODER),
    "qwen3.5": _QWEN35,
    **dict.fromkeys(("qwen3.8", "ornith"), replace(_QWEN35, keeps_thoughts=True)),
    **dict.fromkeys(("nemotron-3-nano", "nemotron-3.5-nano"), _NEMOTRON),
    **dict.fromkeys(("olmo3", "olmo3.1"), replace(_CHATML, tools=_OLMO_TOOLS)),
    **dict.fromkeys(("olmo3-think", "olmo3-32b-think"), _OLMO_THINK),
    "lfm2": _LFM2,
    "lfm2-thinking": replace(_LFM2, thought=_TAGS),
    **dict.fromkeys(("gemma4", "gemma4-small"), _GEMMA4),
    "gemma4-large": replace(_GEMMA4, not_thinking="<|channel>thought\n<channel|>"),
    "functiongemma": _FUNCTION_GEMMA,
    "deepseek3.1": replace(
        _DEEPSEEK, thinking="<think>", not_thinking="</think>", no_thought="</think>", tools=_DEEPSEEK_TOOLS
    ),
    "cogito": replace(_DEEPSEEK, switch="Enable deep thinking subroutine.\n\n", thinking="<think>\n"),
    "glm-4.7": _GLM,
    "glm-ocr": _GLM_OCR,
    "laguna": _LAGUNA,
    "poolside-v1": _POOLSIDE,
    "cohere": _COHERE,
    "glimmer": _GLIMMER,
}
# The renderer whose replies each parser reads. Most have its name, and some models come only with a template.
_PARSERS = {name: name for name in RENDERERS} | {
    "qwen3": "qwen3-vl-instruct",
    "qwen3-thinking": "qwen3-vl-thinking",
    "deepseek3": "deepseek3.1",
    "gemma4-no-thinking": "gemma4",
    **dict.fromkeys(("harmony", "ministral", "passthrough"), ""),
}


def check_renderer(name: str) -> None:
    _check("renderer", name, RENDERERS)


def check_parser(name: str) -> None:
    _check("parser", name, _PARSERS)


def _check(kind: str, name: str, known: Collection[str]) -> None:
    if name and name not in known:
        raise UnsupportedError(f"there is no {kind} {name[:80]!r}; there are {', '.join(known)}")


def stored_template(template: str, renderer: str, parser: str, metadata: Metadata) -> str:
    """The source to use, or nothing. A renderer imitates the template that a GGUF file has, so that one wins."""
    own, name = metadata.text("tokenizer.chat_template", ""), renderer or _PARSERS.get(parser, "")
    # Ollama's library has one name for all sizes. Only the small ones have embeddings for each layer.
    if name == "gemma4" and not metadata.integer("gemma4.embedding_length_per_layer_input", 0):
        name = "gemma4-large"
    style = RENDERERS.get(name)
    if renderer or not template or (template.strip() == _PASSED_THROUGH and (own or style)):
        return own or (style.template() if style else "")
    # Replies are read as the template shows them, and one that leaves reasoning to its parser may not show any.
    # Nor do those that Ollama gave the first reasoning models, such as QwQ.
    reasons = "</think>" in own or (style and "<think>" in style.thinking + style.thought)
    return gotemplate.MARK + template + ("{{/* <think></think> */}}" if reasons else "")
