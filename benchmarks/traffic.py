"""Seeded conversations in every dialect. Each takes a model and `ask(path, body)`, which gives the answer's fields."""

import base64
import io
import random

from PIL import Image
from texts import CODE, PROSE

_WORDS = PROSE.split()
_OPENINGS = [PROSE[:400], PROSE[:200] + CODE[:100], "Be brief."]  # shared, wholly or in part
_SCHEMA = {
    "type": "object",
    "properties": {"town": {"type": "string", "maxLength": 6}, "wet": {"type": "boolean"}},
    "required": ["town", "wet"],
    "additionalProperties": False,
}
_TOOL = {"name": "weather", "description": "Reports rain."}


class Traffic:
    def __init__(self, chat, embedder, reranker, hybrid, windowed, vision):
        self._rng = random.Random(0)
        talk = [self.openai, self.responses, self.anthropic, self.ollama, self.completion]
        self._conversations = {
            chat: [*talk, self.schema, self.tool],
            hybrid: [*talk, self.schema, self.tool],
            windowed: [*talk, self.schema],
            vision: [self.image, self.image, self.ollama],
            embedder: [self.embeddings],
            reranker: [self.ranking],
        }
        self.models = list(self._conversations)
        self.lasting = {"chat": chat, "hybrid": hybrid}
        self.vision = vision
        self.embedder = embedder

    def choose(self, model):
        return self.mistake if self._rng.random() < 0.1 else self._rng.choice(self._conversations[model])

    def _text(self, most=20):
        start = self._rng.randrange(len(_WORDS))
        return " ".join((_WORDS * 2)[start : start + self._rng.randint(1, most)])

    def _coin(self):
        return self._rng.random() < 0.5

    def _length(self):
        return self._rng.randint(1, 24)

    def _sampling(self):
        return {"temperature": self._rng.choice([0, 0.8]), "seed": self._rng.randrange(1 << 30)}

    def _question(self, **more):
        return {"role": "user", "content": self._text(), **more}

    def _chat(self, ask, path, field, body, **more):
        """Up to three turns, each of which repeats the last and its answer."""
        messages = [{"role": "system", "content": self._rng.choice(_OPENINGS)}]
        for _ in range(self._rng.randint(1, 3)):
            messages.append(self._question(**more))
            answer = ask(path, body | {field: messages, "stream": self._coin()})
            reply = answer.get("content") or answer.get("delta") or answer.get("text")
            messages.append({"role": "assistant", "content": reply or "Well."})

    def openai(self, model, ask):
        body = {"model": model, "max_tokens": self._length(), "logprobs": True, "top_logprobs": 20}
        self._chat(ask, "/v1/chat/completions", "messages", body | self._sampling())

    def responses(self, model, ask):
        self._chat(ask, "/v1/responses", "input", {"model": model, "max_output_tokens": 16, "temperature": 0})

    def anthropic(self, model, ask):
        body = {"model": model, "system": self._rng.choice(_OPENINGS), "messages": [self._question()]}
        ask("/v1/messages", body | {"max_tokens": self._length(), "temperature": 0, "stream": self._coin()})

    def ollama(self, model, ask, **more):
        options = {"num_predict": self._length(), "repeat_penalty": 1.1, **self._sampling()}
        self._chat(ask, "/api/chat", "messages", {"model": model, "options": options}, **more)

    def image(self, model, ask):
        size = self._rng.randint(20, 90), self._rng.randint(20, 90)
        Image.frombytes("RGB", size, self._rng.randbytes(3 * size[0] * size[1])).save(file := io.BytesIO(), "PNG")
        self.ollama(model, ask, images=[base64.b64encode(file.getvalue()).decode()])

    def completion(self, model, ask):
        """The prompt repeats itself, so that tokens are drafted."""
        body = {"model": model, "prompt": f"{self._text(10)} " * 3, **self._sampling()}
        if self._coin():
            ask("/completion", body | {"n_predict": self._length(), "stream": self._coin()})
        else:
            ask("/v1/completions", body | {"max_tokens": self._length(), "n": 3, "logprobs": 2})

    def schema(self, model, ask):
        body = {"model": model, "prompt": self._text(), "format": _SCHEMA, "stream": self._coin()}
        ask("/api/generate", body | {"options": {"num_predict": 40, **self._sampling()}})

    def tool(self, model, ask):
        body = {"model": model, "messages": [self._question()], "max_tokens": 80, "stream": self._coin()}
        if self._coin():
            tools = [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}]
            ask("/v1/chat/completions", body | {"tools": tools, "tool_choice": "required", **self._sampling()})
        else:
            tools = [_TOOL | {"input_schema": _SCHEMA}]
            ask("/v1/messages", body | {"tools": tools, "tool_choice": {"type": "any"}, "temperature": 0})

    def _texts(self):
        return [self._text(40) for _ in range(self._rng.randint(1, 6))]

    def embeddings(self, model, ask):
        ask(self._rng.choice(["/v1/embeddings", "/api/embed"]), {"model": model, "input": self._texts()})

    def ranking(self, model, ask):
        ask("/v1/rerank", {"model": model, "query": self._text(), "documents": self._texts()})

    def mistake(self, model, ask):
        body = {"model": model, "messages": [self._question()], "max_tokens": 4}
        mistakes = [
            b'{"model": ',
            body | {"messages": "Hello"},
            body | {"model": "absent"},
            body | {"messages": [{"role": "user", "content": PROSE * 6}]},
        ]
        ask(self._rng.choice(["/v1/chat/completions", "/v1/messages"]), self._rng.choice(mistakes))
