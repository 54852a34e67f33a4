"""Requests as real clients send them. A docstring names the public report or the client that a test stands for."""

import json
import re
import uuid

import pytest

HELLO = [{"role": "user", "content": "Switch the lamp on."}]
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "type": "object"}}}


def function(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def taking(value, **more):
    return {"type": "object", "properties": {"value": value}, **more}


@pytest.mark.parametrize("option", [{"num_ctx": 1024.0}, {"top_k": 20.0}], ids=min)
def test_ollama_whole_number_written_with_a_point(server, chat_model, option):
    """NotPunchnox/rkllama/issues/80: Home Assistant's settings are floats, and Ollama takes them."""
    options = {"num_predict": 2, "temperature": 0, **option}
    reply = server.post("/api/chat", {"model": chat_model, "messages": HELLO, "options": options, "stream": False})
    assert reply["eval_count"] == 2


AWKWARD = {
    "look_ahead": taking({"type": "string", "pattern": r"^(?!-)[a-z-]+$"}),
    "int64_bounds": taking({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
    "null_required": taking({"type": "string"}, required=None),
    "recursive_ref_with_type": taking({"$ref": "#/$defs/node"}, **{"$defs": {"node": NODE}}),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_tool_that_is_not_strict_leaves_the_others_usable(server, chat_model, lamp_tool, kind):
    """codefuturist/email-mcp/issues/58, opencode-ai/opencode/pull/278, coder/coder/pull/27438 and jsonschemabench."""
    tools = [lamp_tool, function("other", AWKWARD[kind])]
    reply = server.post(
        "/v1/chat/completions", {"model": chat_model, "messages": HELLO, "tools": tools, "max_tokens": 1}
    )
    assert reply["usage"]["completion_tokens"] == 1


def test_responses_hosted_tool_on_offer_leaves_the_functions_usable(server, chat_model, lamp_tool):
    """ggml-org/llama.cpp/issues/20156: Codex offers web_search unless it is told not to."""
    tools = [{"type": "function", **lamp_tool["function"]}, {"type": "web_search"}]
    body = {
        "model": chat_model,
        "input": HELLO,
        "tools": tools,
        "tool_choice": {"type": "function", "name": "set_lamp"},
    }
    reply = server.post("/v1/responses", {**body, "temperature": 0, "max_output_tokens": 60})
    assert reply["output"][0]["name"] == "set_lamp"


def test_responses_function_in_a_namespace_can_be_called(server, chat_model, lamp_tool):
    """openai/codex/issues/36942: Codex puts the functions of each MCP server in a namespace."""
    inner = [{"type": "function", **lamp_tool["function"]}]
    tools = [{"type": "namespace", "name": "home", "description": "The house.", "tools": inner}]
    body = {
        "model": chat_model,
        "input": HELLO,
        "tools": tools,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    call = server.post("/v1/responses", {**body, "temperature": 0, "max_output_tokens": 60})["output"][0]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "home", "set_lamp")


def test_call_cut_short_in_a_stream_can_be_sent_back(server, chat_model):
    """local-inference-lab/vllm/issues/684: the server's own unfinished call must not end the conversation."""
    tools = [function("note", taking({"type": "string", "minLength": 400}, required=["value"]))]
    body = {"model": chat_model, "tools": tools, "temperature": 0}
    *chunks, _ = server.events(
        "/v1/chat/completions", {**body, "messages": HELLO, "tool_choice": "required", "max_tokens": 30}
    )
    parts = [part for chunk in chunks for choice in chunk["choices"] for part in choice["delta"].get("tool_calls", [])]
    if not parts:
        return  # a server that holds an unfinished call back leaves nothing to send back
    arguments = "".join(part["function"].get("arguments", "") for part in parts)
    call = {"id": parts[0]["id"], "type": "function", "function": {"name": "note", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "The arguments were cut short."}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    reply = server.post("/v1/chat/completions", {**body, "messages": messages, "max_tokens": 1})
    assert reply["usage"]["completion_tokens"] == 1


def test_anthropic_billing_line_does_not_defeat_the_cache(server, chat_model):
    """ggml-org/llama.cpp/pull/20623: Claude Code opens every system prompt with a line that changes."""
    rules = f"Rules {uuid.uuid4()}. " + "Keep each answer short and plain. " * 30
    for nonce in ("1a2b3", "9f8e7"):
        line = f"x-anthropic-billing-header: cc_version=9.9.9.abc; cc_entrypoint=cli; cch={nonce};"
        system = [{"type": "text", "text": text} for text in (line, rules)]
        usage = server.post(
            "/v1/messages", {"model": chat_model, "system": system, "messages": HELLO, "max_tokens": 1}
        )["usage"]
    assert usage["input_tokens"] < 20 < usage["cache_read_input_tokens"], usage


def test_ollama_role_that_the_template_knows_reaches_it(server, chat_model):
    """ollama/ollama-python/issues/506: Granite's Go templates are steered by messages with the role `control`."""
    name = f"case-{uuid.uuid4().hex[:8]}"
    template = (
        '{{ range .Messages }}{{ if eq .Role "control" }}Work through it in small steps. '
        "{{ else }}{{ .Role }}: {{ .Content }}\n{{ end }}{{ end }}assistant:"
    )
    server.post("/api/create", {"model": name, "from": chat_model, "template": template, "stream": False})
    try:
        body = {"model": name, "stream": False, "options": {"num_predict": 1}, "keep_alive": 0}
        plain = server.post("/api/chat", {**body, "messages": HELLO})
        steered = server.post("/api/chat", {**body, "messages": [{"role": "control", "content": "steps"}, *HELLO]})
    finally:
        server.client.request("DELETE", "/api/delete", content=json.dumps({"model": name}))
    assert steered["prompt_eval_count"] > plain["prompt_eval_count"]


@pytest.mark.parametrize(("path", "field"), [("/api/embeddings", "input"), ("/api/embed", "prompt")])
def test_text_under_the_other_embedding_routes_field_is_embedded_or_refused(server, embed_model, path, field):
    """ollama/ollama/issues/7490: the two routes are easily mixed up, and the answer was 200 with no vector."""
    response = server.send(path, {"model": embed_model, field: "A lamp in the hall."})
    if response.status_code == 200:
        assert len(response.json().get("embedding") or response.json()["embeddings"][0]) == 384
    else:
        assert field in server.refused(response)


@pytest.mark.parametrize("message", [{"role": "user"}, {"role": "user", "content": None}], ids=["missing", "null"])
def test_user_message_without_content_is_refused(server, chat_model, message):
    """A batch line that had lost its text was answered as an empty prompt, with no error."""
    response = server.send("/v1/chat/completions", {"model": chat_model, "messages": [message], "max_tokens": 1})
    assert "content" in server.refused(response)


def test_responses_custom_tool_is_called_with_text(server, chat_model):
    """Codex offers its patch tool so, with a Lark grammar."""
    tool = {
        "type": "custom",
        "name": "move",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "up" | "down"'},
    }
    body = {
        "model": chat_model,
        "input": HELLO,
        "tools": [tool],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    call = server.post(
        "/v1/responses", {**body, "text": {"verbosity": "low"}, "temperature": 0, "max_output_tokens": 60}
    )["output"][0]
    assert (call["type"], call["name"]) == ("custom_tool_call", "move") and call["input"] in ("up", "down")


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "adaptive", "display": "updates"}},
        {
            "tools": [
                {"name": "later", "description": "Not yet.", "input_schema": {"type": "object"}, "defer_loading": True}
            ]
        },
    ],
    ids=["display", "defer_loading"],
)
def test_anthropic_opening_request_of_claude_code(server, chat_model, fields):
    reply = server.post("/v1/messages", {"model": chat_model, "messages": HELLO, "max_tokens": 1, **fields})
    assert reply["usage"]["output_tokens"] == 1


def test_anthropic_overflow_is_worded_as_clients_expect(server, chat_model, context_size):
    """Claude Code compacts its history when it reads this wording, and otherwise loses the turn."""
    messages = [{"role": "user", "content": "one two " * context_size}]
    message = server.refused(server.send("/v1/messages", {"model": chat_model, "messages": messages, "max_tokens": 1}))
    assert re.match(rf"prompt is too long: \d+ tokens > {context_size} maximum", message), message


def test_cache_does_not_give_a_prompt_away_token_by_token(server, chat_model):
    """A guess that is right in its first digit alone must look like any wrong one."""
    opening = f"Note {uuid.uuid4().int % 10**8:08}. The code is "
    server.post("/completion", {"model": chat_model, "prompt": f"{opening}7305 and it opens the shed.", "n_predict": 1})
    cached = [
        server.post("/completion", {"model": chat_model, "prompt": f"{opening}{guess}!", "n_predict": 1})[
            "tokens_cached"
        ]
        for guess in ("2222", "7222", "7322")
    ]
    assert len(set(cached)) < 3, cached
