"""Every route that takes a body, called as `puna batch` calls the application, with no socket."""

import base64
import hashlib
import json
import math
from functools import cache
from urllib.parse import quote

from starlette.testclient import TestClient

import puna
from fuzz.case import SETTINGS, target
from fuzz.mutations import as_json, mutated, mutated_bytes, mutated_text, with_some
from fuzz.texts import CALL, GO_TEMPLATE, GRAMMAR, MESSAGES, SCHEMA, TOOL
from puna import store
from puna.server.app import application
from puna.server.catalog import Catalog
from puna.server.guards import Guards
from puna.server.pool.model_pool import ModelPool
from puna.server.request_context import Server

_FUNCTION = TOOL["function"]
_SAMPLING = {
    "seed": 1,
    "stop": ["a", "\n"],
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "typical_p": 0.9,
    "repeat_penalty": 1.1,
    "repeat_last_n": 8,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "mirostat": 2,
    "mirostat_tau": 4.0,
    "mirostat_eta": 0.2,
}
_LLAMA = _SAMPLING | {
    "n_predict": 2,
    "n": 2,
    "n_cmpl": 2,
    "n_probs": 2,
    "n_indent": 1,
    "t_max_predict_ms": 5.0,
    "ignore_eos": True,
    "cache_prompt": False,
    "cache": False,
    "logit_bias": [[5, 1.0], ["sky", False]],
    "top_n_sigma": 1.0,
    "xtc_probability": 0.5,
    "xtc_threshold": 0.1,
    "dry_multiplier": 0.8,
    "dry_base": 2.0,
    "dry_allowed_length": 1,
    "dry_penalty_last_n": 9,
    "dry_sequence_breakers": ["\n"],
    "samplers": ["top_k", "temperature"],
    "id_slot": 1,
    "grammar": GRAMMAR,
    "json_schema": SCHEMA,
    "lora": [{"id": 0, "scale": 0.5}],
    "min_keep": 0,
}
_OPENAI = _LLAMA | {
    "logit_bias": {"5": 1.0, "sky": -2},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "stream_options": {"include_usage": True},
}
_OLLAMA = {"keep_alive": "5m", "format": SCHEMA, "think": "low", "truncate": False, "logprobs": True, "top_logprobs": 2}
_OPTIONS = _SAMPLING | {"num_ctx": 300, "num_keep": 1}


def _openai(url):
    call = CALL | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    turns = [*MESSAGES[:2], MESSAGES[2] | {"tool_calls": [call]}, MESSAGES[3]]
    chat = _OPENAI | {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    chat |= {"logprobs": True, "reasoning_effort": "low", "reasoning_budget_tokens": 1, "max_completion_tokens": 2}
    chat |= {"reasoning_budget_message": "Stop.", "chat_template_kwargs": {"a": [1]}, "parallel_tool_calls": False}
    shown = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    for path in ("/v1/chat/completions", "/v1/chat/completions/input_tokens", "/apply-template"):
        yield path, {"model": "chat", "messages": turns, "max_tokens": 3}, chat
        yield path, {"model": "chat", "messages": MESSAGES[1:2], "tools": [TOOL], "max_tokens": 3}, chat
        yield path, {"model": "sees", "messages": shown, "max_tokens": 3}, _OPENAI
    more = _OPENAI | {"suffix": "a", "echo": True, "logprobs": 2, "best_of": 1}
    for prompt in ("Why?", [5, 6], ["Why?", [5, 6]]):
        yield "/v1/completions", {"model": "chat", "prompt": prompt, "max_tokens": 3}, more
        yield "/v1/completions", {"model": "chat", "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1}, more


def _responses(url):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "1", "output": "None"},
    ]
    more = {"instructions": "Be brief.", "temperature": 0.5, "top_p": 0.9, "top_logprobs": 2, "truncation": "auto"}
    more |= {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "metadata": {"a": "b"}}
    more |= {"tools": [{"type": "function", **_FUNCTION}], "reasoning": {"effort": "low", "summary": "auto"}}
    more |= {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}, "include": ["a"]}
    shown = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    for path in ("/v1/responses", "/v1/responses", "/v1/responses/input_tokens"):
        yield path, {"model": "chat", "input": items, "max_output_tokens": 3}, more
        yield path, {"model": "sees", "input": shown, "max_output_tokens": 3}, more


def _anthropic(data):
    used = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "No"}], "is_error": True}
    turns = [
        MESSAGES[1],
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, used]},
        {"role": "user", "content": [result]},
    ]
    more = {"system": [{"type": "text", "text": "Be brief."}], "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    more |= {"tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 1}, "top_k": 3}
    more |= {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}}
    more |= {"stop_sequences": ["a"], "temperature": 0.5}
    shown = [{"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": data}}]}]
    for path in ("/v1/messages", "/v1/messages", "/v1/messages/count_tokens"):
        yield path, {"model": "chat", "messages": turns, "max_tokens": 3}, more
        yield path, {"model": "sees", "messages": shown, "max_tokens": 3}, more


def _ollama(data):
    turns = [MESSAGES[0], {"role": "user", "content": "Rain?"}, MESSAGES[2] | {"thinking": "Hm."}, MESSAGES[3]]
    shown = {"role": "user", "content": "Why?", "images": [data]}
    for options in ({"num_predict": 3}, {"num_predict": 3} | _OPTIONS):
        more = _OLLAMA | {"system": "Be brief.", "context": [5, 6], "raw": True, "suffix": "a"}
        yield "/api/generate", {"model": "chat", "prompt": "Why?", "options": options}, more
        yield "/api/generate", {"model": "sees", "prompt": "[img-0]", "images": [data], "options": options}, more
        yield "/api/chat", {"model": "chat", "messages": turns, "options": options}, _OLLAMA | {"tools": [TOOL]}
        yield "/api/chat", {"model": "sees", "messages": [shown], "options": options}, _OLLAMA
    more = {"truncate": False, "dimensions": 4, "options": {"num_ctx": 3}, "keep_alive": 60.0}
    yield "/api/embed", {"model": "embeds", "input": ["the sky", "blue"]}, more
    yield "/api/embeddings", {"model": "embeds", "prompt": "the sky"}, more


def _management(digest):
    more = {"template": GO_TEMPLATE, "system": "Be brief.", "license": ["MIT"], "parameters": _OPTIONS}
    more |= {"messages": [{"role": "user", "content": "Hi", "tool_calls": [CALL]}], "renderer": "qwen3.5"}
    more |= {"parser": "qwen3.5", "requires": "0.1", "adapters": {"a.gguf": digest}, "draft_files": {"d.gguf": digest}}
    yield "/api/create", {"model": "made", "from": "chat"}, more
    yield "/api/create", {"model": "made", "files": {"a/model.gguf": digest}}, more | {"quantize": "f16"}
    yield "/api/copy", {"source": "chat", "destination": "a/made:b"}, {}
    yield "/api/show", {"model": "made", "verbose": True}, {"name": "chat", "options": {}}
    yield "/api/delete", {"model": "made"}, {}
    yield "/api/pull", {"model": "a.example:1/b/c:d", "insecure": True}, {}
    yield "/api/push", {"model": "made", "insecure": True}, {}
    yield f"/api/blobs/{digest}", {}, {}


def _llama(data):
    more = _LLAMA | {"return_tokens": True, "response_fields": ["content", "generation_settings/seed"]}
    shown = {"prompt_string": "<__media__>", "multimodal_data": [data]}
    for model, prompt in (("chat", "Why?"), ("chat", [5, "sky"]), ("chat", [["a", 5], "b"]), ("sees", shown)):
        yield "/completion", {"model": model, "prompt": prompt, "n_predict": 3}, more
    around = {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "c", "text": "d"}], "prompt": "e"}
    yield "/infill", {"model": "chat", "n_predict": 3, **around}, more
    yield "/tokenize", {"model": "chat", "content": "Grüße"}, {"add_special": True, "with_pieces": True}
    yield "/detokenize", {"model": "chat", "tokens": [5, 200]}, {}
    for action in ("save", "restore", "erase"):
        yield f"/slots/0?action={action}", {"model": "chat", "filename": "a"}, {}
    yield "/lora-adapters?model=chat", [{"id": 0, "scale": 1.0}], {}
    more = {"dimensions": 4, "encoding_format": "base64", "embd_normalize": 1}
    for given in ("the sky", [5, 6], ["the sky", [5, 6], {"text": "a", "instruction": "b"}], {"image": data}):
        for path in ("/v1/embeddings", "/embedding"):
            yield path, {"model": "embeds", "input": given}, more
    more = {"top_n": 1, "return_documents": True}
    yield "/v1/rerank", {"model": "ranks", "query": "the sky", "documents": ["blue", {"text": "a"}]}, more


@cache
def _requests(seeds):
    """Each with the fields that it may also have."""
    data = base64.b64encode((seeds / "picture.png").read_bytes()).decode()
    url = f"data:image/png;base64,{data}"
    digest = hashlib.sha256((seeds / "chat.gguf").read_bytes()).hexdigest()
    dialects = _openai(url), _responses(url), _anthropic(data), _ollama(data), _llama(data)
    return [request for dialect in (*dialects, _management(f"sha256:{digest}")) for request in dialect]


@cache
def _client(seeds):
    """And the answer to a sound request, from before any other."""
    for name, files in {
        "chat": ["chat.gguf"],
        "sees": ["models/seeing-smolvlm", "projectors/seeing-smolvlm"],
        "embeds": ["models/t5encoder"],
        "ranks": ["models/bert-reranker"],
    }.items():
        store.create_from_modelfile(name, "".join(f"FROM {file}\n" for file in files), seeds)
    pool = ModelPool(SETTINGS | {"memory": 4 * SETTINGS["memory"], "context": 700}, {}, math.inf)
    client = TestClient(application(Server(Catalog([]), pool, Guards(), 8)), "http://localhost").__enter__()
    return client, _usual(client)


def _usual(client):
    body = {"model": "chat", "prompt": "Why?", "n_predict": 3, "temperature": 0, "n_probs": 1, "id_slot": 0}
    return client.post("/completion", json=body).json()["completion_probabilities"]


def _not_json(word):
    raise AssertionError(f"an answer has {word}")


@target
def http(case):
    (client, usual) = _client(case.seeds)
    (path, body, more) = case.choice(_requests(case.seeds))
    if isinstance(body, dict):
        added = with_some(case, {"stream": case.random() < 0.5}, more)
        body = case.choice([body | added, body | mutated(case, added), mutated(case, body | added)])
    else:
        body = mutated(case, body)
    if case.random() < 0.3 and ("?" in path or ":" in path):
        start = path.rindex("/") + 1
        path = path[:start] + quote(mutated_text(case, path[start:])[:5000], "?=", errors="surrogatepass")
    data = as_json(body).encode()
    case.note(path, body)
    method = "DELETE" if path == "/api/delete" else "POST"
    response = client.request(method, path, content=mutated_bytes(case, data) if case.random() < 0.03 else data)
    failure = response.text.partition("puna failed")[2][:30] or (response.status_code >= 500 and response.text[:40])
    assert not failure, f"{failure} at {path}"
    for line in response.content.splitlines():
        if line and not line.startswith(b"event:") and line != b"data: [DONE]":
            json.loads(line.removeprefix(b"data: "), parse_constant=_not_json)
    if response.is_error or case.random() < 0.2:
        assert _usual(client) == usual, "a sound request has another answer"
    if response.is_error:
        raise puna.RequestError(response.text)
