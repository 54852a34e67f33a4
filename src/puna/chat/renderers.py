"""The chat template of a stored model, which may carry a Go template or only name Ollama's renderer or parser."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from puna import gotemplate
from puna.errors import UnsupportedError
from puna.gguf import Metadata

JINJA_MARK = "{# Jinja template #}"  # how a stored template begins if it is not in Go's language

_PASSED_THROUGH = "{{ .Prompt }}"  # what Ollama writes for a model that has no template
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_BETWEEN_TAGS = re.compile(r"(?<=[%}]\})\s+(?=\{[{%])")


class RendererTemplate:
    """A Jinja equivalent of one of Ollama's renderers: some files in `formats`, and defaults for their variables.

    Those files write text only through expressions, so their layout means nothing. Their comments are removed too,
    since a model's abilities are judged by the words in its template.
    """

    def __init__(self, *files: str, **defaults: str | float | bool) -> None:
        self._files = ("common", *files)
        self._defaults = defaults

    def template(self) -> str:
        folder = Path(__file__).with_name("formats")
        texts = [
            f"{{% set {name} = {name} | default({json.dumps(value)}) %}}" for name, value in self._defaults.items()
        ]
        texts += [(folder / f"{name}.jinja").read_text(encoding="utf-8") for name in self._files]
        return _BETWEEN_TAGS.sub("", _COMMENT.sub("", "".join(texts))).strip()


_QWEN_XML = ("xml_calls", "qwen_results")
_QWEN38 = {"preserve_thinking": True, "json_scalars": True}
_POOLSIDE = ("think_tags", "glm_calls", "poolside_header")
_OLMO = (
    "You are Olmo, a helpful AI assistant built by Ai2. Your date cutoff is December 2024, and your model weights are "
    "available at https://huggingface.co/allenai."
)

# For files without a template of their own. Where a renderer differs from the makers' template, these follow the
# makers.
RENDERERS = {
    "qwen3-vl-instruct": RendererTemplate("qwen_results", "qwen3_plain", "qwen3"),
    "qwen3-vl-thinking": RendererTemplate("think_tags", "qwen_results", "qwen3_thinking", "qwen3"),
    "qwen3-coder": RendererTemplate(*_QWEN_XML, "qwen3_coder"),
    "qwen3.5": RendererTemplate("think_tags", *_QWEN_XML, "qwen35"),
    "qwen3.8": RendererTemplate(*_QWEN_XML, "qwen38", "qwen35", **_QWEN38),
    "ornith": RendererTemplate("think_tags", *_QWEN_XML, "qwen35", **_QWEN38),
    "nemotron-3-nano": RendererTemplate(*_QWEN_XML, "nemotron", version=3),
    "nemotron-3.5-nano": RendererTemplate(*_QWEN_XML, "nemotron", version=3.5),
    "olmo3": RendererTemplate("python_calls", "olmo3", identity="You are a helpful function-calling AI assistant."),
    "olmo3.1": RendererTemplate("python_calls", "olmo3", identity=_OLMO),
    "olmo3-think": RendererTemplate("olmo3_think", identity=_OLMO),
    "olmo3-32b-think": RendererTemplate("olmo3_think", identity="You are a helpful AI assistant."),
    "lfm2": RendererTemplate("python_calls", "lfm2_plain", "lfm2"),
    "lfm2-thinking": RendererTemplate("think_tags", "python_calls", "lfm2_thinking", "lfm2"),
    **dict.fromkeys(("gemma4", "gemma4-small"), RendererTemplate("gemma_values", "gemma4", quote='<|"|>')),
    "gemma4-large": RendererTemplate("gemma_values", "gemma4", quote='<|"|>', large=True),
    "functiongemma": RendererTemplate("gemma_values", "functiongemma", quote="<escape>", always_described=True),
    "deepseek3.1": RendererTemplate("think_tags", "deepseek31"),
    "cogito": RendererTemplate("cogito"),
    "glm-4.7": RendererTemplate("think_tags", "glm_calls", "glm"),
    "glm-ocr": RendererTemplate("think_tags", "glm_calls", "glm", ocr=True),
    "laguna": RendererTemplate(*_POOLSIDE, "laguna"),
    "poolside-v1": RendererTemplate(*_POOLSIDE, "poolside"),
    "cohere": RendererTemplate("cohere"),
    "glimmer": RendererTemplate("glimmer"),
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
    """The template source to use, or "".

    A renderer only imitates the GGUF file's template, so the file's is preferred.
    """
    own = metadata.text("tokenizer.chat_template", "")
    equivalent = RENDERERS.get(_renderer_name(renderer, parser, metadata))
    if not template or template.strip() == _PASSED_THROUGH:
        return own or (equivalent.template() if equivalent else "")
    if template.startswith(JINJA_MARK):
        return template.removeprefix(JINJA_MARK)
    if renderer and (own or renderer in RENDERERS):
        return stored_template("", renderer, parser, metadata)
    # The reply format is detected from the template, but a Go template may leave reasoning to its parser and never
    # mention it. The same holds for Ollama's templates of the first reasoning models, such as QwQ.
    reasons = "</think>" in own or (equivalent and "<think>" in equivalent.template())
    return gotemplate.MARK + template + ("{{/* <think></think> */}}" if reasons else "")


def tool_template(source: str, metadata: Metadata) -> str:
    """The template for requests with tools, if it is not `source`.

    Command R and Hermes have a second one for those. A Go template that lists no tools gives way to the file's own,
    as in Ollama, since that has the syntax that the model was trained on.
    """
    own = metadata.text("tokenizer.chat_template", "")
    second = metadata.text("tokenizer.chat_template.tool_use", "")
    if source.startswith(gotemplate.MARK) and ".Tools" not in source:
        return second or (own if re.search(r"\btools\b", own) else "")
    return second if source == own else ""


def _renderer_name(renderer: str, parser: str, metadata: Metadata) -> str:
    """A renderer that puna lacks is likely to be a revision of its parser's, or of its architecture's."""
    name = renderer if renderer in RENDERERS else _PARSERS.get(parser, "")
    if renderer and not name:
        architecture = metadata.text("general.architecture", "")
        name = next((known for known in RENDERERS if architecture.startswith(known.replace(".", ""))), "")
    # Ollama's library has one name for all sizes. Only the small ones have embeddings for each layer.
    if name == "gemma4" and not metadata.integer("gemma4.embedding_length_per_layer_input", 0):
        return "gemma4-large"
    return name
