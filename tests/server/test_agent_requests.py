"""What agents and frameworks send beyond the plain forms. Shapes are checked by the official clients' own types."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from puna.server.dialects.anthropic_content import Thought

HI = [{"role": "user", "content": "Hi"}]
PATCH = 'start: "*** Begin" LF line+ "*** End"\nline: "+" /["\\\\é🦙\\t]{2}/ LF\n%import common.LF'
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object", "properties": {}}}


def unused(response):
    assert response.status_code == 200, response.text
    return response.headers.get("puna-unused-fields", "").split(", ")


def events_of(server, body):
    return pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(server.events("/v1/responses", body))


@pytest.fixture
def lamp(lamp_tool):
    return {"type": "function", **lamp_tool["function"]}


@pytest.fixture
def forced(model):
    return {"model": model, "input": HI, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize(
    ("path", "more", "name"),
    [
        ("/v1/responses", {"tools": [{"type": "mcp", "tools": 1}]}, "tools.mcp"),
        ("/v1/responses", {"tools": [{"type": "tool_search"}]}, "tools.tool_search"),
        ("/v1/responses", {"store": True}, "store"),
        ("/v1/responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("/v1/responses", {"reasoning": {"effort": "ultra"}}, "reasoning.effort"),
        ("/v1/responses", {"input": [{"type": "web_search_call", "id": "ws_1"}, *HI]}, "input.web_search_call"),
        ("/v1/responses", {"input": [{"type": "reasoning", "encrypted_content": "x"}, *HI]}, "input.encrypted_content"),
        ("/v1/chat/completions", {"tools": [{"type": "web_search"}]}, "tools.web_search"),
        ("/v1/chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("/v1/chat/completions", {"prompt_cache_options": {"ttl": "30m"}}, "prompt_cache_options.ttl"),
        ("/v1/chat/completions", {"timings_per_token": True}, "timings_per_token"),
        ("/v1/chat/completions", {"tools": [{"name": "f"}, {"name": "f", "description": "!"}]}, "tools.f.duplicate"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.bash_20250124"),
        ("/v1/messages", {"thinking": {"type": "adaptive", "display": "poems"}}, "thinking.display"),
        ("/v1/messages", {"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ("/api/chat", {"options": {"num_predict": 1, "tfs_z": 0.9}}, "options.tfs_z"),
        ("/api/chat", {"shift": True}, "shift"),
        ("/api/chat", {"tools": [{"type": "web_search"}]}, "tools.web_search"),
    ],
)
def test_a_hint_is_passed_over_and_named(server, model, path, more, name):
    short = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    assert name in unused(server.send(path, {"model": model, "messages": HI, "input": HI, **short, **more}))


def test_other_spellings_give_the_same_answer(server, model):
    plain = {"model": model, "messages": HI, "max_tokens": 4, "top_k": 5, "temperature": 2, "seed": 7}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    other = plain | {"messages": parts, "max_tokens": 4.0, "top_k": "5", "seed": 7.0, "tool_choice": {"type": "auto"}}
    expected = server.post("/v1/chat/completions", plain)["choices"]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert server.post("/v1/chat/completions", json.dumps(other).encode(encoding))["choices"] == expected
    assert "max_tokens" in server.refused(server.send("/v1/chat/completions", plain | {"max_tokens": 4.5}))


def test_overflow_is_worded_for_each_api(server, model):
    context = server.client.get("/props").json()["default_generation_settings"]["n_ctx"]
    text = "fox " * context
    body = {"model": model, "messages": [{"role": "user", "content": text}], "input": text}
    count = server.post("/v1/chat/completions/input_tokens", body)["input_tokens"]

    def error(path, **more):
        response = server.send(path, body | more)
        assert response.status_code == 400
        return response.json()["error"]

    assert error("/v1/messages")["message"] == f"prompt is too long: {count} tokens > {context} maximum"
    chat = error("/v1/chat/completions")
    assert chat["code"] == error("/v1/responses")["code"] == "context_length_exceeded"
    assert f"maximum context length is {context} tokens. However, your messages resulted in {count}" in chat["message"]
    llama = error("/completion", prompt=text)
    assert (llama["type"], llama["n_ctx"]) == ("exceed_context_size_error", context)
    assert f"({llama['n_prompt_tokens']} tokens) exceeds the available context size" in llama["message"]
    assert error("/api/chat").startswith("the prompt is longer than the context length")


def test_namesakes_in_namespaces_are_told_apart(server, forced, lamp):
    spaces = [{"type": "namespace", "name": name, "description": "", "tools": [lamp]} for name in ("hall", "shed")]
    tools = [*spaces, lamp, lamp | {"name": "shed__set_lamp"}]
    for namespace, name in [("hall", "set_lamp"), ("shed", "set_lamp"), (None, "set_lamp"), (None, "shed__set_lamp")]:
        choice = {"type": "function", "name": name, "namespace": namespace}
        (call,) = events_of(server, forced | {"tools": tools, "tool_choice": choice})[-1].response.output
        assert (call.namespace, call.name) == (namespace, name)


def test_a_custom_tool_follows_its_grammar_in_both_of_openais_apis(server, forced, model):
    grammar = {"syntax": "lark", "definition": PATCH}
    body = forced | {"tools": [{"type": "custom", "name": "patch", "format": {"type": "grammar", **grammar}}]}
    events = events_of(server, body | {"temperature": 50, "seed": 1})
    (call,) = events[-1].response.output
    first, *lines, last = call.input.split("\n")
    assert (first, last) == ("*** Begin", "*** End")
    assert lines and all(line[0] == "+" and len(line) == 3 and set(line[1:]) <= set('"\\é🦙\t') for line in lines)
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == call.input
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    server.post("/v1/responses", body | {"input": [*HI, call.model_dump(), result], "max_output_tokens": 1})

    format = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r'say "\\n"\n'}}
    chat = {"model": model, "messages": HI, "tools": [{"type": "custom", "custom": {"name": "say", "format": format}}]}
    chat |= {"tool_choice": {"type": "custom", "custom": {"name": "say"}}, "parallel_tool_calls": False}
    reply = openai.types.chat.ChatCompletion.model_validate(server.post("/v1/chat/completions", chat))
    assert reply.choices[0].message.tool_calls[0].custom.input == 'say "\\n"\n'
    *chunks, _ = server.events("/v1/chat/completions", chat)
    parts = [part for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(part["custom"]["input"] for part in parts) == 'say "\\n"\n'


def test_what_a_tool_is_not_held_to_is_named(server, forced):
    ahead = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?!x)"}}}
    format = {"type": "grammar", "syntax": "regex", "definition": r"\bx"}
    tools = [{"type": "function", "name": "f", "parameters": ahead}, {"type": "custom", "name": "g", "format": format}]
    response = server.send("/v1/responses", forced | {"tools": tools, "max_output_tokens": 1})
    assert unused(response) == ["tools.f.properties.a.pattern", "tools.g.format"]


def test_a_clients_search_loads_a_tool_without_changing_the_prefix(server, forced, lamp):
    later = lamp | {"defer_loading": True}
    body = forced | {"tools": [SEARCH, later], "instructions": "Search first."}
    first = events_of(server, body)[-1].response
    (search,) = first.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {})
    alone = server.post("/v1/responses/input_tokens", body | {"tools": [SEARCH]})["input_tokens"]
    assert first.usage.input_tokens == alone
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [later]}
    body |= {"input": [*HI, search.model_dump(), found], "tool_choice": {"type": "function", "name": "set_lamp"}}
    second = events_of(server, body)[-1].response
    assert second.output[0].name == "set_lamp"
    assert second.usage.input_tokens_details.cached_tokens >= alone - 16


def test_anthropics_deferred_tool_costs_nothing_until_it_is_referred_to(server, model, lamp_schema):
    def count(tools, messages=HI):
        body = {"model": model, "messages": messages, "tools": tools}
        return server.post("/v1/messages/count_tokens", body)["input_tokens"]

    search = {"name": "search", "input_schema": {"type": "object"}}
    later = {"name": "set_lamp", "description": "word " * 100, "input_schema": lamp_schema, "defer_loading": True}
    assert count([search, later]) == count([search])
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count([search, later, hosted]) == count([search, later | {"defer_loading": False}])
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "set_lamp"}],
    }
    messages = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert count([search, later], messages) > count([search], messages) + 100
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": later}}
    body = {"model": model, "messages": [*HI, {"role": "system", "content": [addition]}], "max_tokens": 99}
    body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    assert server.post("/v1/messages", body)["content"][0]["name"] == "set_lamp"


def test_thinking_that_is_not_displayed_comes_back_in_its_signature(server, anthropic_client, thinker):
    body = {"model": thinker, "messages": HI, "max_tokens": 6, "extra_body": {"temperature": 0}}
    (shown,) = anthropic_client.messages.create(**body).content
    with anthropic_client.messages.stream(**body, thinking={"type": "adaptive", "display": "omitted"}) as stream:
        (hidden,) = stream.get_final_message().content
    assert shown.thinking and not hidden.thinking
    assert Thought(signature=hidden.signature).reasoning == shown.thinking
    redacted = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, hidden.model_dump()]}
    response = server.send("/v1/messages", {"model": thinker, "messages": [*HI, redacted, *HI], "max_tokens": 1})
    assert unused(response) == ["messages.content.redacted_thinking"]
    anthropic.types.Message.model_validate(response.json())


def test_openais_older_functions(server, model, lamp_tool):
    body = {"model": model, "messages": HI, "functions": [lamp_tool["function"]], "function_call": {"name": "set_lamp"}}
    (choice,) = openai.types.chat.ChatCompletion.model_validate(server.post("/v1/chat/completions", body)).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments).keys()) == ("function_call", "set_lamp", {"on"})
    older = [{"role": "assistant", "function_call": call.model_dump()}, {"role": "function", "name": "set_lamp"}]
    newer = [{"role": "assistant", "tool_calls": [{"function": call.model_dump()}]}, {"role": "tool", "content": ""}]
    prompt = server.post("/apply-template", {"messages": HI + newer, "tools": [lamp_tool]})
    assert server.post("/apply-template", body | {"messages": HI + older}) == prompt


def test_a_name_with_spaces_is_called(server, model, lamp_tool):
    function = lamp_tool["function"] | {"name": "Set the lamp (hall) é"}
    body = {"model": model, "messages": HI, "tools": [{"function": function}], "tool_choice": "any"}
    reply = server.post("/v1/chat/completions", body | {"parallel_tool_calls": False})
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == function["name"]


def test_ollamas_penalties_count_over_its_window(server, model):
    """With a window of one token, a reward this large repeats the prompt's last token."""

    def written(**options):
        options |= {"temperature": 0, "num_predict": 12}
        return server.post("/api/generate", {"model": model, "prompt": "Hi", "options": options, "stream": False})

    assert written(presence_penalty=-99, repeat_last_n=0)["response"] == written()["response"]
    reply = written(presence_penalty=-99, repeat_last_n=1)
    last_of_prompt = reply["context"][reply["prompt_eval_count"] - 1]
    assert reply["context"][-12:] == [last_of_prompt] * 12
