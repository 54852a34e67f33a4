"""The guards, the limits, and fields that cannot be honoured."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import refusal
from support.serving import serving

from puna import PunaError
from puna.server import durations, fields
from puna.server.dialects import anthropic, llama, ollama, openai, responses, tools

HI = [{"role": "user", "content": "Hi"}]
HOSTED = {"type": "web_search_20250305", "name": "web_search"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
MANAGING = ["/api/pull", "/api/push", "/api/create", "/api/copy", f"/api/blobs/sha256:{'0' * 64}", "/slots/0"]


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "http://localhost:5173"}, 200),
        ({"Origin": "vscode-webview://abc"}, 200),
        ({"Origin": "https://app.friend.example"}, 200),
        ({"Host": "127.0.0.1.foreign.example"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "foreign.example", "Origin": "http://foreign.example"}, 403),
        ({"Origin": "https://app.friend.example.foreign.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_hosts_and_origins(server, headers, status):
    for path in ("/", "/api/version"):
        response = server.client.get(path, headers=headers)
        assert response.status_code == status
        assert response.headers.get("access-control-allow-origin") == (headers.get("Origin") if status == 200 else None)


def test_a_browser_gets_the_page_and_a_client_the_plain_answer(server):
    assert server.client.get("/").text == "Ollama is running"
    assert server.client.head("/").status_code == 200
    assert server.client.get("/", headers={"Accept": "text/html,*/*"}).headers["content-type"].startswith("text/html")


def test_keys(model):
    with serving(model, "--admin-key", "root", PUNA_API_KEY="user") as running:
        http = running.http
        bearer = {key: {"Authorization": f"Bearer {key}"} for key in ("user", "root", "use", "")}
        for headers in ({}, bearer["use"], {"Authorization": "Basic user"}, {"x-api-key": b"us\xe9r"}):
            for path in ("/v1/models", "/api/tags", "/metrics", "/props"):
                http.refused(http.client.get(path, headers=headers), [401])
        for headers in (bearer["user"], bearer["root"], {"x-api-key": "user"}):
            assert http.client.get("/api/ps", headers=headers).status_code == 200
        for path in MANAGING:
            http.refused(http.send(path, {}), [401])
            http.refused(http.send(path, {}, bearer["user"]), [403])
            http.refused(http.send(path, {}, bearer["root"]), [400])
        http.refused(http.client.delete("/api/delete", headers=bearer["user"]), [403])
        assert [http.client.get(path).status_code for path in ("/", "/health")] == [200, 200]
        preflight = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
        assert http.client.options("/api/chat", headers=preflight).status_code == 200


def test_what_stops_the_server_from_starting(base_url, tmp_path):
    assert "needs a key" in refusal("serve", "--host", "0.0.0.0", "--port", 0)
    assert "--port" in refusal("serve", "--host", "127.0.0.1", "--port", base_url.rpartition(":")[2])
    assert "absent.gguf" in refusal("serve", "--host", "127.0.0.1", "--port", 0, tmp_path / "absent.gguf")


def test_a_request_names_no_path_and_starts_no_download(server, hub, model, tmp_path):
    (tmp_path / "other.gguf").symlink_to(model)
    hub.requests.clear()
    for name in (str(tmp_path / "other.gguf"), "owner/repo", "hf.co/owner/repo", "../../other"):
        server.refused(server.send("/v1/completions", {"model": name, "prompt": "Hi"}), [400, 404])
        server.refused(server.send("/api/show", {"model": name}), [400, 404])
        assert "error" in server.send("/api/create", {"model": "new", "from": name, "stream": False}).json()
    image = {"type": "image_url", "image_url": {"url": f"{hub.url}/owner/repo"}}
    assert "image_url" in server.refused(
        server.send("/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]})
    )
    pull = {"model": f"{hub.url.removeprefix('http://')}/owner/repo", "insecure": True, "stream": False}
    assert "PUNA_ALLOWED_REGISTRIES" in server.refused(server.send("/api/pull", pull))
    for filename in ("../state", "/tmp/state", "a\n", ""):
        server.refused(server.send("/slots/0?action=save", {"filename": filename}))
    assert hub.requests == []


def test_prompts_are_not_logged(running, model):
    for more in ({}, {"temperature": -1}, {"grammar": "quince"}):
        running.http.send("/v1/completions", {"model": model, "prompt": "quince", "max_tokens": 1, **more})
    assert "quince" not in running.log.read_text()


def test_limits(server, embedder):
    big = b" " * (32 << 20) + b"{}"
    for content in (big, iter([big])):
        assert "32 MiB" in server.refused(server.client.post("/completion", content=content), [413])
    assert "has over" in server.refused(server.send("/completion", {"prompt": "a " * (8 << 20)}))
    assert "512" in server.refused(server.send("/completion", {"prompt": ["a"] * 5, "n": 128}))
    assert "32768" in server.refused(server.send("/v1/embeddings", {"model": embedder, "input": ["a"] * 32769}))
    assert len(server.post("/api/embed", {"model": embedder, "input": ["a"] * 2049})["embeddings"]) == 2049
    server.refused(server.send("/completion", {"prompt": "a", "json_schema": {"enum": ["a" * (1 << 20)]}}))
    server.refused(server.send("/completion", {"prompt": "a", "seed": 1 << 70}))
    for content in (
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "json_schema":' + b'{"a":' * 10**5,
    ):
        server.refused(server.send("/completion", content))
    assert server.send("/tokenize", b'\xef\xbb\xbf{"content": "a"}\r\n').status_code == 200


def test_unknown_routes_and_methods_get_errors_of_their_dialect(server):
    assert isinstance(server.client.get("/api/nothing").json()["error"], str)
    assert server.client.get("/v1/messages").json()["type"] == "error"
    server.refused(server.client.get("/v1/completions"), [405])


@pytest.mark.parametrize(
    "path, more, name",
    [
        ("/v1/chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("/v1/chat/completions", {"dynatemp_range": 1}, "dynatemp_range"),
        ("/v1/chat/completions", {"samplers": ["temperature", "top_k"]}, "samplers"),
        ("/v1/completions", {"best_of": 2}, "best_of"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/api/chat", {"messages": [HI[0] | {"images": ["AA=="]}]}, "cannot take images"),
        ("/api/generate", {"template": "{{ .Prompt }}"}, "template"),
        ("/api/generate", {"keep_alive": "soon"}, "keep_alive"),
        ("/v1/responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ("/v1/responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tool to call"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "store set to false"),
        ("/v1/responses", {"input": [{"role": "user"}]}, "content"),
        ("/v1/messages", {"tools": [HOSTED], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [PDF]}]}, "send the text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "send the text"),
        ("/completion", {"n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
        ("/infill", {}, "fill-in-the-middle"),
    ],
)
def test_a_field_is_refused_by_name(server, model, path, more, name):
    given = {"input": "Hi"} if path == "/v1/responses" else {"messages": HI, "prompt": "Hi"}
    assert name in server.refused(server.send(path, {"model": model, **given, **more}))


def test_fields_with_no_effect_are_reported(server, model):
    options = {"num_predict": 1, "num_gpu": 9, "temprature": 1, "tfs_z": 1, "top_k": None}
    body = {"model": model, "messages": [HI[0] | {"images": [], "é\n": 1}], "options": options, "format": None}
    response = server.send("/api/chat", body)
    assert response.status_code == 200
    assert response.headers["puna-unused-fields"] == "messages.%C3%A9%0A, options.num_gpu, options.temprature"


def test_every_field_of_the_official_clients_is_known():
    """It is honoured, refused, or one of the hints that docs/server.md lists, which cannot change an answer."""
    from anthropic.types import ToolParam, message_create_params
    from ollama import _types
    from openai.types import completion_create_params
    from openai.types.chat import completion_create_params as chat_params
    from openai.types.responses import FunctionToolParam, response_create_params
    from openai.types.shared_params import Reasoning

    documented = (Path(__file__).parents[2] / "docs/server.md").read_text(encoding="utf-8")
    for ours, theirs in [
        (openai.Chat, chat_params.CompletionCreateParamsStreaming),
        (openai.Completion, completion_create_params.CompletionCreateParamsStreaming),
        (responses.Request, response_create_params.ResponseCreateParamsStreaming),
        (anthropic.Request, message_create_params.MessageCreateParamsStreaming),
        (responses.Reasoning, Reasoning),
        (tools.Tool, FunctionToolParam),
        (anthropic.Tool, ToolParam),
        (ollama.Prompt, _types.GenerateRequest),
        (ollama.Chat, _types.ChatRequest),
        (ollama.Options, _types.Options),
    ]:
        names = set(getattr(theirs, "model_fields", theirs.__annotations__))
        rest = names - {*ours.__struct_encode_fields__, *ours.refused}
        assert {name for name in rest if f"`{name}`" not in documented} == set(), ours


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([0.5, "", "a", "user", "text", "function", "²"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "text", "name", "²"]), inner, max_size=3)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("kind", [openai.Chat, responses.Request, anthropic.Request, ollama.Chat, llama.Completion])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(data=st.data())
def test_any_json_is_read_or_refused(kind, data):
    more = data.draw(
        st.dictionaries(st.sampled_from([*kind.__struct_encode_fields__, *kind.refused]), _JSON, max_size=2)
    )
    try:
        body, _ = fields.read(json.dumps({"model": "m", "messages": HI, "prompt": "Hi", **more}).encode(), kind)
        options = body.call().options if kind is ollama.Chat else body.options()
        options |= {} if kind in (ollama.Chat, llama.Completion) else body.render().options
    except PunaError as error:
        assert "\n" not in str(error)
    else:
        assert None not in options.values()


def test_durations():
    expected = {"1h30m": 5400, "1.5s": 1.5, "20ms": 0.02, "90": 90, 0: 0, "0": 0, -1: math.inf, "-1m": math.inf}
    assert {text: durations.seconds(text) for text in expected} == expected
    for text in ("", "1d", "m", "1m2", "nan"):
        with pytest.raises(PunaError, match="keep_alive"):
            durations.seconds(text)
