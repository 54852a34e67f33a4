"""Chat templates by name or by path, for model files that have none."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from puna import gotemplate
from puna.errors import RequestError
from puna.files import read_user_text

# For a model that has no template. As in Ollama, the messages' texts are all of the prompt.
CONTINUATION = gotemplate.MARK + "{{ .Prompt }}"


@dataclass(frozen=True)
class Style:
    """The form of each role's turn, in which {} stands for the message."""

    user: str
    assistant: str
    system: str | None = None

    def template(self) -> str:
        forms = {"user": self.user, "assistant": self.assistant, "system": self.system}
        turns = "".join(_turn(role, form) for role, form in forms.items() if form)
        # A trailing space is left out of the prompt, since the model's tokens begin with their own.
        opening = _literal(self.assistant.partition("{}")[0].rstrip(" "))
        return f"{{% for message in messages %}}{turns}{{% endfor %}}{{{{ {opening} if add_generation_prompt }}}}"


def _turn(role: str, form: str) -> str:
    before, _, after = map(_literal, form.partition("{}"))
    return f"{{{{ {before} ~ message.content ~ {after} if message.role == '{role}' }}}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _by_role(form: str) -> Style:
    return Style(*(form.replace("ROLE", role) for role in ("user", "assistant", "system")))


def _cohere(role: str) -> str:
    return f"<|START_OF_TURN_TOKEN|><|{role}_TOKEN|>{{}}<|END_OF_TURN_TOKEN|>"


_GROK = "{}<|separator|>\n\n"
NAMED = {
    "chatml": _by_role("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "command-r": Style(_cohere("USER"), _cohere("CHATBOT"), _cohere("SYSTEM")),
    "deepseek3": Style("<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>", "{}\n\n"),
    "gemma": Style("<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n"),
    "granite": _by_role("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    "grok-2": Style(f"Human: {_GROK}", f"Assistant: {_GROK}", f"System: {_GROK}"),
    "llama2": Style("[INST] {} [/INST]", " {}</s>"),
    "llama3": _by_role("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    "llama4": _by_role("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>"),
    "mistral": Style("[INST] {}[/INST]", " {}</s>"),
    "mistral-v7": Style("[INST] {}[/INST]", " {}</s>", "[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]"),
    "mistral-v7-tekken": Style("[INST]{}[/INST]", "{}</s>", "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]"),
    "phi3": _by_role("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _by_role("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "rwkv-world": Style("User: {}\n\n", "Assistant: {}\n\n", "System: {}\n\n"),
    "vicuna": Style("USER: {}\n", "ASSISTANT: {}</s>\n", "{}\n\n"),
    "zephyr": _by_role("<|ROLE|>\n{}</s>\n"),
}


def template_source(given: str | os.PathLike[str]) -> str:
    """The Jinja source for a name, for a file's path, or for the source itself."""
    if not isinstance(given, str | os.PathLike):
        raise RequestError("a chat template is given by its name, its path or its text")
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if isinstance(given, str) and given.lower() in NAMED:
        return NAMED[given.lower()].template()
    if not os.path.exists(path := os.path.expanduser(given)):
        raise RequestError(f"the chat template {str(given)[:200]!r} is neither a file nor one of {', '.join(NAMED)}")
    return read_user_text(Path(path))
