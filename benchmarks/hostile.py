"""Requests that are within the server's limits, but made to take as much time or memory as they can."""

import base64
import io
import json
import random
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from PIL import Image

from puna.files import home

_COMPLETE = "/v1/completions"
_CHAT = "/v1/chat/completions"
_SLOT_FILE = "hostile-benchmark"
_TOKENS = range(100, 49_000)  # of SmolLM2's vocabulary


@dataclass(frozen=True)
class Case:
    """`bodies` are sent at once. They are made only when wanted, since some have 30 MB."""

    name: str
    model: str  # whose other clients it could disturb
    path: str
    bodies: Callable[[], list[dict]]
    before: dict | None = None  # a completion that comes first, to put a long prompt in the cache
    unfinished: bool = False  # whether the last byte of each body is never sent


@dataclass
class Attempt:
    """Sends a case's requests and discards their answers. Leaving the `with` block abandons those that still run."""

    port: int
    case: Case
    statuses: list[int] = field(default_factory=list)  # of those that were answered

    def __post_init__(self):
        bodies = self.case.bodies()
        distinct = {id(body): body for body in bodies}  # copies share their bytes
        encoded = {key: self._request(body) for key, body in distinct.items()}
        self._requests = [encoded[id(body)] for body in bodies]

    def _request(self, body):
        data = json.dumps({"model": self.case.model} | body).encode()
        head = f"POST {self.case.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[: len(data) - self.case.unfinished]

    def __enter__(self):
        self._sockets = [socket.create_connection(("127.0.0.1", self.port)) for _ in self._requests]
        self._threads = [threading.Thread(target=self._talk, args=pair) for pair in zip(self._sockets, self._requests)]
        for thread in self._threads:
            thread.start()
        return self

    def _talk(self, connection, request):
        with suppress(OSError):  # a refusal may come before the whole body is taken
            connection.sendall(request)
        with suppress(OSError):
            if start := connection.recv(1 << 16):
                self.statuses.append(int(start.split()[1]))
            while connection.recv(1 << 20):
                pass

    @property
    def done(self):
        return not any(thread.is_alive() for thread in self._threads)

    def __exit__(self, *exception):
        for connection, thread in zip(self._sockets, self._threads):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()
            connection.close()


def remove_saved_slot():
    (home() / "slots" / f"slot-{_SLOT_FILE}").unlink(missing_ok=True)


def _ids(count, seed=0):
    return random.Random(seed).choices(_TOKENS, k=count)


def _words(characters):
    return " ".join(f"word{i % 9973}" for i in range(characters // 8))[:characters]


def _long(prompt="Once", **fields):
    return {"prompt": prompt, "max_tokens": 500, "ignore_eos": True, "stream": True, "seed": 1} | fields


def _chat(content="Hi", **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 30, "temperature": 0} | fields


def _held_to(schema):
    return _chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def _endless_schema():
    parent = {"parent": {"$ref": "#/$defs/Node"}}
    node = {"type": "object", "properties": parent, "required": ["parent"]}
    return node | {"$defs": {"Node": node}}


def _schema_of_references(count):
    """Its last property cannot be enforced, so all the work on it ends in a refusal."""
    leaves = {
        f"D{i}": {"type": "object", "properties": {"a": {"type": "string"}, "id": {"const": i}}} for i in range(count)
    }
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in leaves}
    return {"type": "object", "properties": properties | {"last": {"not": {"type": "string"}}}, "$defs": leaves}


@cache
def _image(width, height, mode):
    Image.new(mode, (width, height)).save(file := io.BytesIO(), "PNG", **({"transparency": 0} if mode == "P" else {}))
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return _chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}])


def _sampling_cases(model):
    stops = [" " * 4090 + str(i) for i in range(256)]
    fields = {
        "n=64": lambda: {"n": 64},
        "n=128, uncached": lambda: {"n": 128, "prompt": _ids(200), "cache": False},
        "512 prompts": lambda: {"prompt": [_ids(100, seed) for seed in range(512)]},
        "Scoring 64 prompts": lambda: {"prompt": [_ids(500, seed) for seed in range(64)], "echo": True, "logprobs": 20},
        "256 long stop strings, n=64": lambda: {"n": 64, "stop": stops, "logit_bias": [[" " * 64, 100]]},
        "A bias for every token, n=128": lambda: {"n": 128, "logit_bias": dict.fromkeys(_TOKENS, 0.5)},
        "128 logprobs, n=64": lambda: {"n": 64, "logprobs": 128},
        "Every cut over all tokens, n=64": lambda: {"n": 64, "top_k": 0, "min_p": 0, "top_p": 0.999, "typical_p": 0.99},
    }
    return [Case(name, model, _COMPLETE, lambda make=make: [_long(**make())]) for name, make in fields.items()]


def _deep_cases(model, context):
    known = _ids(context * 7 // 8)
    dry = {"n": 64, "dry_multiplier": 1, "dry_sequence_breakers": [f"{i:x}" for i in range(256)]}
    bodies = {
        "Prefill at the end of the context": _long(known + _ids(context // 8 - 8, 1), max_tokens=4),
        "n=64 at the end of the context": _long(known, n=64, max_tokens=context // 10),
        "DRY over the whole context, n=64": _long(known, max_tokens=context // 10, **dry),
    }
    before = {"prompt": known, "max_tokens": 1, "id_slot": 63}
    cases = [Case(name, model, _COMPLETE, lambda body=body: [body], before) for name, body in bodies.items()]
    echo = _long(known, max_tokens=0, echo=True, logprobs=5)
    return [
        *cases,
        Case("Saving that state", model, "/slots/63?action=save", lambda: [{"filename": _SLOT_FILE}], before),
        Case("Restoring it", model, "/slots/63?action=restore", lambda: [{"filename": _SLOT_FILE}]),
        Case("Scoring a long prompt with echo", model, _COMPLETE, lambda: [echo], before),
    ]


_LARK_BRACKETS = 'start: item+\nitem: /[^()]/+ | "(" start ")"'


def _grammar_cases(model):
    brackets = 'root ::= item+\nitem ::= [^()]+ | "(" root ")"'
    words = {"enum": [f"word {i:x}" for i in range(50_000)]}
    patterns = {"allOf": [{"allOf": [{"pattern": f"{letter}.{{20}}$"}] * 2} for letter in "abcdefgh"]}
    string = {"type": "string", "minLength": 2000}

    def offering(count, schema):
        parameters = ({"properties": {f"a{i}": schema}} for i in range(count))
        tools = [{"name": f"f{i}", "parameters": each} for i, each in enumerate(parameters)]
        return _chat(tools=[{"type": "function", "function": tool} for tool in tools], tool_choice="required")

    def custom(lark):
        tool = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "lark", "definition": lark}}
        return {"input": "Hi", "tools": [tool], "tool_choice": "required", "max_output_tokens": 60}

    return [
        Case("A grammar that forces text for ever", model, _COMPLETE, lambda: [_long(grammar='root ::= "a" root')]),
        Case("A pattern of nested repeats", model, _CHAT, lambda: [_held_to({"pattern": "^((a{999}){999}){999}$"})]),
        Case("Patterns in nested allOf", model, _CHAT, lambda: [_held_to(patterns | {"type": "string"})]),
        Case("An enum of 50,000", model, _CHAT, lambda: [_held_to(words)]),
        Case("A schema, n=64", model, _CHAT, lambda: [_held_to(string) | {"n": 64, "max_tokens": 200}]),
        Case("An ambiguous grammar, n=64", model, _COMPLETE, lambda: [_long(grammar=brackets, n=64)]),
        Case("Tools with such patterns", model, _CHAT, lambda: [offering(8, patterns | {"type": "string"})]),
        Case("A custom tool's ambiguous grammar", model, "/v1/responses", lambda: [custom(_LARK_BRACKETS)]),
        Case("A schema that requires itself", model, _CHAT, lambda: [_held_to(_endless_schema())]),
        Case("An ambiguous grammar", model, _COMPLETE, lambda: [_long(grammar=brackets, temperature=0)]),
        Case("Six schemas of 1,500 references", model, _CHAT, lambda: [_held_to(_schema_of_references(1500))] * 6),
    ]


def _large_cases(model):
    def tools():
        return [{"type": "function", "function": {"name": "f", "description": _words(15_000_000)}}]

    biased = {"prompt": "Once", "n": 128, "n_predict": 1, "logit_bias": [[token, 0.5] for token in _TOKENS]}

    return [
        Case(
            "30 unfinished uploads of 30 MB",
            model,
            "/tokenize",
            lambda: [{"content": " " * 30_000_000}] * 30,
            None,
            True,
        ),
        Case(
            "Tokenizing 3 MB, with pieces",
            model,
            "/tokenize",
            lambda: [{"content": _words(3_000_000), "with_pieces": True}],
        ),
        Case("Tokenizing 30 MB", model, "/tokenize", lambda: [{"content": _words(30_000_000)}]),
        Case("30 MB of unused fields", model, _CHAT, lambda: [_chat() | {f"f{i}": 0 for i in range(2_000_000)}]),
        Case("15 MB in /api/chat", model, "/api/chat", lambda: [_chat(_words(15_000_000))]),
        Case("15 MB in a tool's description", model, _CHAT, lambda: [_chat(tools=tools())]),
        Case("4 million token ids", model, _COMPLETE, lambda: [{"prompt": [7] * 4_000_000}]),
        Case("Detokenizing 2 million ids", model, "/detokenize", lambda: [{"tokens": _ids(2_000_000)}]),
        Case("100,000 messages", model, "/api/chat", lambda: [{"messages": _chat()["messages"] * 100_000}]),
        Case("Large settings to give back, n=128", model, "/completion", lambda: [biased]),
        Case("Another number of threads", model, "/api/chat", lambda: [_chat(options={"num_thread": 1})]),
        Case("A small num_ctx", model, "/api/chat", lambda: [_chat(options={"num_ctx": 64, "num_predict": 30})]),
    ]


def cases(chat, vision, embedder, context):
    """`chat` is a SmolLM2 that was loaded with this context."""
    return [
        *_sampling_cases(chat),
        *_deep_cases(chat, context),
        *_grammar_cases(chat),
        *_large_cases(chat),
        Case("n=64 on two models", chat, _COMPLETE, lambda: [_long(n=64), _long(n=64, model=vision)]),
        Case("A photo of 640 by 480", vision, _CHAT, lambda: [_image(640, 480, "RGB")]),
        Case("A PNG of 79 million pixels", vision, _CHAT, lambda: [_image(8900, 8900, "P")]),
        Case("32,768 texts to embed", embedder, "/v1/embeddings", lambda: [{"input": [_words(200)] * 32_768}]),
    ]
