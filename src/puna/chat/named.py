"""Chat templates by name or by path, for model files that have none."""

import json
import os
from pathlib import Path

from puna.chat.template import MAX_SOURCE
from puna.errors import ModelFileError, RequestError


def template_of(user: str, assistant: str, system: str | None, opening: str | None = None) -> str:
    """Each role's form has {} for its text. A reply opens as the assistant's does, unless `opening` is given."""

    def written(form: str) -> str:
        before, after = form.split("{}")
        return f"{{{{ {json.dumps(before)} + message.content + {json.dumps(after)} }}}}"

    forms = {"user": user, "assistant": assistant} | ({"system": system} if system else {})
    turns = "".join(f"{{% if message.role == '{r}' %}}{written(form)}{{% endif %}}" for r, form in forms.items())
    opening = assistant.partition("{}")[0] if opening is None else opening
    reply = f"{{% if add_generation_prompt %}}{{{{ {json.dumps(opening)} }}}}{{% endif %}}"
    return f"{{% for message in messages %}}{turns}{{% endfor %}}{reply}"


def _by_role(form: str) -> str:
    return template_of(*(form.replace("ROLE", role) for role in ("user", "assistant", "system")))


def _cohere(role: str) -> str:
    return f"<|START_OF_TURN_TOKEN|><|{role}_TOKEN|>{{}}<|END_OF_TURN_TOKEN|>"


_GROK = "{}<|separator|>\n\n"
NAMED = {
    "chatml": _by_role("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "command-r": template_of(_cohere("USER"), _cohere("CHATBOT"), _cohere("SYSTEM")),
    "deepseek3": template_of("<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>", "{}\n\n"),
    "gemma": template_of("<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n", None),
    "granite": _by_role("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    "grok-2": template_of(f"Human: {_GROK}", f"Assistant: {_GROK}", f"System: {_GROK}", "Assistant:"),
    "llama2": template_of("[INST] {} [/INST]", " {}</s>", None, ""),
    "llama3": _by_role("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    "llama4": _by_role("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>"),
    "mistral": template_of("[INST] {}[/INST]", " {}</s>", None, ""),
    "mistral-v7": template_of("[INST] {}[/INST]", " {}</s>", "[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", ""),
    "mistral-v7-tekken": template_of("[INST]{}[/INST]", "{}</s>", "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]"),
    "phi3": _by_role("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _by_role("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "rwkv-world": template_of("User: {}\n\n", "Assistant: {}\n\n", "System: {}\n\n", "Assistant:"),
    "vicuna": template_of("USER: {}\n", "ASSISTANT: {}</s>\n", "{}\n\n", "ASSISTANT:"),
    "zephyr": _by_role("<|ROLE|>\n{}</s>\n"),
}


def template_source(given: str | os.PathLike[str]) -> str:
    """The Jinja source for a name, for a file's path, or for the source itself."""
    if not isinstance(given, str | os.PathLike):
        raise RequestError("a chat template is given by its name, its path or its text")
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if isinstance(given, str) and given.lower() in NAMED:
        return NAMED[given.lower()]
    try:
        with Path(given).expanduser().open(encoding="utf-8-sig") as file:
            return file.read(MAX_SOURCE + 1)
    except UnicodeDecodeError as error:
        raise ModelFileError(f"the chat template {given} is not UTF-8 text; save it as that") from error
    except (OSError, ValueError) as error:
        names = ", ".join(NAMED)
        raise RequestError(
            f"the chat template {str(given)[:200]!r} is neither a readable file nor one of {names}"
        ) from error
