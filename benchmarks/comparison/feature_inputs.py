"""The models and photos of the feature cases. Each model is a Modelfile that goes into the engines' stores."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
from adapters import random_adapter
from PIL import Image

import puna
from comparison.model_files import checkpoint, vision_files

CONTEXT = 8192
REPLY_TOKENS = 16

# SmolLM2's turns with tools in the system prompt, as Jinja for the file and as a Go template for Ollama.
_CALL = 'To call one, write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>.'
_JINJA = (
    "{% if tools %}<|im_start|>system\nYou have these tools:\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    + _CALL
    + "<|im_end|>\n{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    '{% for call in message.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": '
    "{{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GO = (
    "{{ if .Tools }}<|im_start|>system\nYou have these tools:\n{{ range .Tools }}{{ json . }}\n{{ end }}"
    + _CALL
    + "<|im_end|>\n{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "</tool_call>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
_GO_VISION = "<|im_start|>{{ range .Messages }}User:{{ .Content }}<end_of_utterance>\n{{ end }}Assistant:"


class FeatureInputs:
    """`stores` are the servers."""

    def __init__(self, bed, stores):
        self._models = bed.models.absolute()
        self._scratch = bed.scratch
        self._file = bed.model
        self._stores = stores
        self.model = cache(self._model)
        self._stocked = 1

    def _model(self, name):
        model = {"name": name, "context": CONTEXT, "tokens": REPLY_TOKENS, "go": _GO} | self._parts(*name.split("-", 1))
        lines = [f"FROM {model[part]}" for part in ("path", "projector") if part in model]
        lines += [f"ADAPTER {model['adapter']}"] if "adapter" in model else []
        settings = {"num_ctx": model["context"], "num_predict": model["tokens"], "temperature": 0}
        lines += [f"PARAMETER {key} {value}" for key, value in settings.items()]
        for store in self._stores:
            store.create(name, lines, model["go"])
        return {key: str(value) if isinstance(value, Path) else value for key, value in model.items()}

    def _parts(self, kind, size=None):
        small = self._file("135m-q8_0")
        match kind:
            case "first":
                return {"path": self._file(size), "context": 512, "tokens": 1}
            case "tools":
                puna.edit(small, path := self._scratch / "tools.gguf", set={"tokenizer.chat_template": _JINJA})
                return {"path": path}
            case "embedder":
                return {"path": self._file("minilm-f16"), "context": 512, "go": None}
            case "reranker":
                return {"path": self._file("marco-f16"), "context": 512, "go": None}
            case "vision":
                return vision_files(self._models, "q8_0", 512) | {"go": _GO_VISION}
            case "adapted":
                return {
                    "path": small,
                    "adapter": random_adapter(small, int(size), "F16", self._scratch / f"{size}.gguf"),
                }
        return {"path": small}

    def stock(self, count):
        """Bring the stores to this many models."""
        base = {"from": self.model("chat")["name"]}
        for number in range(self._stocked, count):
            for store in self._stores:
                store.post("/api/create", {"name": f"stock-{number}"}, system=f"You are number {number}.", **base)
        for store in self._stores if count < self._stocked else ():
            store.client("rm", *(f"stock-{number}" for number in range(count, self._stocked)))
        self._stocked = count

    def folder(self, size):
        """A checkpoint without the cache's links, which Ollama refuses."""
        path = self._scratch / size
        return path if path.exists() else shutil.copytree(checkpoint(size), path)

    def photo(self, rng):
        seed = rng.randrange(1 << 30)
        noise = np.random.default_rng(seed).integers(0, 256, (96, 128, 3), np.uint8)
        Image.fromarray(noise).resize((512, 384)).save(path := self._scratch / f"{seed}.jpg")
        return path
