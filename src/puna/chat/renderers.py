"""The chat template of a stored model, which may carry a Go template or only the name of one of Ollama's renderers."""

import json

from puna import gotemplate
from puna.chat.named import NAMED, template_of
from puna.errors import UnsupportedError

_PASSED_THROUGH = "{{ .Prompt }}"  # what Ollama writes for a model that has no template
_JSON_CALLS = {
    "explanation": (
        "To call a function, write its name and arguments as a JSON object between these tags:\n<tool_call>\n"
        '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    ),
    "call": """{{ '{"name": "' + call.name + '", "arguments": ' + call.arguments | tojson + '}' }}""",
}
_XML_CALLS = {
    "explanation": (
        "To call a function, write this and nothing after it:\n<tool_call>\n<function=function_name>\n"
        "<parameter=parameter_name>\nvalue\n</parameter>\n</function>\n</tool_call>"
    ),
    "call": (
        r"{{ '<function=' + call.name + '>\n' }}{% for key, value in call.arguments.items() %}"
        r"{{ '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}"
        "{% endfor %}</function>"
    ),
}


def _chatml(calls: dict[str, str], thinks: bool) -> str:
    """ChatML with tools, and with reasoning that is kept from the last user's message on."""
    thought = (
        r"{% if message.reasoning_content and 'user' not in turns[loop.index:] | map(attribute='role') %}"
        r"{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}"
    )
    opening = r"{{ '<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}"
    pieces = [
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}",
        r"{% if tools %}{{ '<|im_start|>system\n' + (system + '\n\n' if system else '') + '# Tools\n\n<tools>\n' }}",
        r"{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}",
        "{{ " + json.dumps(f"</tools>\n\n{calls['explanation']}<|im_end|>\n") + " }}{% endif %}",
        "{% set turns = messages[1:] if tools and system else messages %}",
        "{% for message in turns %}{% if message.role == 'tool' %}",
        "{% if loop.first or loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}",
        r"{{ '\n<tool_response>\n' + message.content + '\n</tool_response>' }}",
        r"{% if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}",
        r"{% else %}{{ '<|im_start|>' + message.role + '\n' }}",
        thought * thinks,
        "{{ message.content or '' }}{% for call in (message.tool_calls or []) | map(attribute='function') %}",
        r"{{ ('\n' if message.content or not loop.first else '') + '<tool_call>\n' }}",
        calls["call"],
        r"{{ '\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\n' }}{% endif %}{% endfor %}",
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}",
        opening * thinks,
        "{% endif %}",
    ]
    return "".join(pieces)


_GEMMA4 = ("<|turn>user\n{}<turn|>\n", "<|turn>model\n{}<turn|>\n", "<|turn>system\n{}<turn|>\n")
_GLM = ("<|user|>{}", "<|assistant|></think>{}", "<|system|>{}")
_DEEPSEEK = ("<｜User｜>{}", "<｜Assistant｜></think>{}<｜end▁of▁sentence｜>", "{}")
# For files without a template of their own. None is for a renderer that has no stand-in.
_RENDERERS = {
    "qwen3-vl-instruct": _chatml(_JSON_CALLS, thinks=False),
    "qwen3-vl-thinking": _chatml(_JSON_CALLS, thinks=True),
    "qwen3-coder": _chatml(_XML_CALLS, thinks=False),
    **dict.fromkeys(("qwen3.5", "qwen3.8", "ornith"), _chatml(_XML_CALLS, thinks=True)),
    **dict.fromkeys(("nemotron-3-nano", "nemotron-3.5-nano"), _chatml(_XML_CALLS, thinks=True)),
    **dict.fromkeys(("olmo3", "olmo3.1", "lfm2"), NAMED["chatml"]),
    **dict.fromkeys(("olmo3-think", "olmo3-32b-think"), NAMED["chatml"] + "{{ '<think>' if add_generation_prompt }}"),
    "lfm2-thinking": NAMED["chatml"] + "{# Replies may hold <think> and </think>. #}",
    **dict.fromkeys(("gemma4", "gemma4-small"), template_of(*_GEMMA4)),
    "gemma4-large": template_of(*_GEMMA4, "<|turn>model\n<|channel>thought\n<channel|>"),
    "deepseek3.1": template_of(*_DEEPSEEK),
    "cogito": NAMED["deepseek3"],
    "glm-4.7": "[gMASK]<sop>" + template_of(*_GLM),
    **dict.fromkeys(("glm-ocr", "functiongemma", "laguna", "poolside-v1", "cohere", "glimmer")),
}


def check_renderer(name: str) -> None:
    if name and name not in _RENDERERS:
        raise UnsupportedError(f"there is no renderer {name[:80]!r}; there are {', '.join(_RENDERERS)}")


def stored_template(template: str, renderer: str, own: str) -> str:
    """The source to use, given the GGUF file's `own`, or nothing. A renderer imitates that one, so that one wins."""
    if renderer:
        return own or _RENDERERS.get(renderer) or ""
    if not template or (own and template.strip() == _PASSED_THROUGH):
        return own
    return gotemplate.MARK + template
