"""Shapes, checked by the official clients' own types, and meanings, checked against the Python interface."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

import puna

HI = [{"role": "user", "content": "Hi"}]
TEXT = "The quick brown fox jumps"
WORDS = 'root ::= "red green blue"'
JAVASCRIPT = Path(__file__).with_name("javascript")


@pytest.fixture(scope="module")
def direct(model):
    with puna.load(model, threads=1) as loaded:
        yield loaded


def test_every_dialect_samples_as_the_python_interface_does(server, direct, model):
    options = {"temperature": 3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.3, "seed": 5}
    chat = direct.chat(HI, max_tokens=12, **options).text
    body = {"model": model, "messages": HI}
    assert server.generate("/v1/chat/completions", body | options | {"max_tokens": 12})[0] == chat
    lines = server.lines("/api/chat", body | {"options": options | {"num_predict": 12}})
    assert "".join(line["message"]["content"] for line in lines) == chat
    events = server.events("/completion", {"prompt": TEXT, "n_predict": 12, **options})
    expected = direct.generate(TEXT, max_tokens=12, **options)
    assert [token for event in events for token in event["tokens"]] == expected.tokens
    assert "".join(event["content"] for event in events) == expected.text
    greedy = direct.chat(HI, max_tokens=12, temperature=0).text
    assert server.post("/v1/messages", body | {"max_tokens": 12, "top_k": 1})["content"][0]["text"] == greedy


def test_openai_chat_shapes(server, thinker, lamp_tool):
    body = {"model": thinker, "messages": HI, "tools": [lamp_tool], "tool_choice": "required", "seed": 1, "n": 2}
    body |= {"parallel_tool_calls": False, "reasoning_budget_tokens": 5, "logprobs": True, "top_logprobs": 1}
    reply = openai.types.chat.ChatCompletion.model_validate(server.post("/v1/chat/completions", body))
    *chunks, _ = server.events("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate(chunk) for chunk in chunks]
    assert chunks[-1].usage.total_tokens == reply.usage.total_tokens
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0
    for choice in reply.choices:
        deltas = [each.delta for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == choice.message.reasoning_content
        arguments = "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or [])
        assert (arguments, choice.finish_reason) == (choice.message.tool_calls[0].function.arguments, "tool_calls")


def test_a_tool_may_have_keywords_that_are_not_enforced_unless_it_is_strict(server):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"not": {"const": 1}}}}}
    body = {"messages": HI, "max_tokens": 1, "tools": [{"type": "function", "function": function}]}
    server.post("/v1/chat/completions", body)
    assert "strict" not in server.post("/apply-template", body)["prompt"]
    function["strict"] = True
    assert "not" in server.refused(server.send("/v1/chat/completions", body))


def test_openai_echo_scores_the_prompt(openai_client, direct, model):
    (choice,) = openai_client.completions.create(model=model, prompt=TEXT, echo=True, logprobs=2, max_tokens=0).choices
    ids = direct.tokenize(TEXT, add_special=True)
    logits = direct.logits(ids).astype(float)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(ids) - 1), ids[1:]]
    assert (choice.text, choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (TEXT, None, None)
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert [TEXT[at:].startswith(token) for at, token in zip(choice.logprobs.text_offset, choice.logprobs.tokens)] == [
        True
    ] * len(ids)


def test_responses_events_and_a_tool_round_trip(server, openai_client, model, lamp_tool):
    tool = {"type": "function", **lamp_tool["function"], "strict": True}
    body = {"model": model, "input": HI, "tools": [tool], "parallel_tool_calls": False}
    forced = body | {"tool_choice": {"type": "function", "name": "set_lamp"}}
    for request, status in ((forced, "completed"), (body | {"max_output_tokens": 3, "top_logprobs": 1}, "incomplete")):
        events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(
            server.events("/v1/responses", request)
        )
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].response.output, events[-1].response.status) == ([], status)
    with openai_client.responses.stream(**forced) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments).keys() == {"on"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    counted = openai_client.responses.input_tokens.count(**body | {"input": [*HI, call, result]}).input_tokens
    function = {"name": call.name, "arguments": call.arguments}
    turns = [
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "done"},
    ]
    chat = {"messages": HI + turns, "tools": [lamp_tool]}
    assert counted == server.post("/v1/chat/completions/input_tokens", chat)["input_tokens"]


def test_reasoning_in_responses_and_ollama(server, ollama_client, thinker):
    body = {"model": thinker, "input": "Hi", "temperature": 0, "max_output_tokens": 6}
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(server.events("/v1/responses", body))
    (item,) = events[-1].response.output
    options = {"temperature": 0, "num_predict": 6}
    assert item.content[0].text == ollama_client.chat(thinker, HI, think=True, options=options).message.thinking != ""
    summarized = server.events("/v1/responses", body | {"reasoning": {"summary": "auto"}})
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(summarized)
    deltas = "".join(event.delta for event in events if event.type == "response.reasoning_summary_text.delta")
    assert deltas == events[-1].response.output[0].summary[0].text == item.content[0].text
    assert not ollama_client.generate(thinker, "Hi", think=False, options={"num_predict": 20}).thinking


def test_anthropic_thinking_then_a_call(server, anthropic_client, thinker, lamp_schema):
    body = {"model": thinker, "messages": HI, "max_tokens": 200, "thinking": {"type": "enabled", "budget_tokens": 5}}
    body["tools"] = [{"name": "set_lamp", "input_schema": lamp_schema}]
    body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    whole = anthropic.types.Message.model_validate(server.post("/v1/messages", body | {"temperature": 0}))
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(
        server.events("/v1/messages", body)
    )
    with anthropic_client.messages.stream(**body, extra_body={"temperature": 0}) as stream:
        streamed = stream.get_final_message()
    assert [block.type for block in streamed.content] == ["thinking", "tool_use"]
    assert (streamed.content[0].thinking, streamed.content[1].input) == (
        whole.content[0].thinking,
        whole.content[1].input,
    )
    assert streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens == (
        anthropic_client.messages.count_tokens(**{key: body[key] for key in body.keys() - {"max_tokens"}}).input_tokens
    )


def test_the_stop_text_is_named(server, model):
    output = {"format": {"type": "json_schema", "schema": {"const": "red green"}}}
    body = {"model": model, "messages": HI, "max_tokens": 50, "output_config": output, "stop_sequences": ["x", "gr"]}
    reply = server.post("/v1/messages", body)
    assert (reply["stop_reason"], reply["stop_sequence"], reply["content"][0]["text"]) == (
        "stop_sequence",
        "gr",
        '"red ',
    )
    fields = ["content", "stop_type", "stopping_word", "generation_settings/top_k"]
    reply = server.post("/completion", {"prompt": "Hi", "grammar": WORDS, "stop": ["gr"], "response_fields": fields})
    assert reply == dict(zip(fields, ["red ", "word", "gr", 40]))


def test_ollama_gives_a_call_whole(server, ollama_client, model, lamp_tool):
    """Ollama cannot force a call, but with a format the reply is either that or a call."""

    def calls(seed, stream):
        options = {"seed": seed, "temperature": 1000, "num_predict": 90}
        reply = ollama_client.chat(model, HI, tools=[lamp_tool], format={"const": 1}, options=options, stream=stream)
        return [call.function for part in (reply if stream else [reply]) for call in part.message.tool_calls or []]

    seed, found = next((seed, found) for seed in range(40) if (found := calls(seed, True)))
    assert (found[0].name, found[0].arguments.keys()) == ("set_lamp", {"on"}) and calls(seed, False) == found


def test_ollama_drops_old_turns_and_says_so(server, model):
    system = {"role": "system", "content": "Be brief."}
    turn = [HI[0], {"role": "assistant", "content": TEXT * 3}]
    body = {"model": model, "stream": False, "options": {"num_ctx": 200, "num_predict": 8, "temperature": 0}}
    reply = server.post("/api/chat", body | {"messages": [system, *turn * 20, *HI]})
    kept = 20 - reply["dropped_messages"] // 2
    same = server.post("/api/chat", body | {"messages": [system, *turn * kept, *HI], "truncate": False})
    assert 0 < kept < 20 and "dropped_messages" not in same
    assert (reply["message"], reply["prompt_eval_count"]) == (same["message"], same["prompt_eval_count"])
    more = server.post("/v1/chat/completions/input_tokens", {"messages": [system, *turn * (kept + 1), *HI]})
    assert more["input_tokens"] + 8 > 200 >= reply["prompt_eval_count"] + 8
    assert "200" in server.refused(server.send("/api/chat", body | {"messages": turn * 20 + HI, "truncate": False}))


def test_old_turns_go_but_a_developers_instructions_stay(server, model):
    def read(role):
        turns = [{"role": role, "content": TEXT}, *HI, {"role": "assistant", "content": TEXT * 999}, *HI]
        body = {"model": model, "input": turns, "truncation": "auto", "max_output_tokens": 1}
        return server.post("/v1/responses", body)["usage"]["input_tokens"]

    assert read("developer") == read("system")


def test_ollama_goes_on_from_a_context(ollama_client, model):
    first = ollama_client.generate(model, "Hi", options={"num_predict": 4})
    second = ollama_client.generate(model, "Hi", context=first.context, options={"num_predict": 4})
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    assert second.context[: len(first.context)] == first.context and second.prompt_eval_count > len(first.context)


def test_llama_prompts_biases_and_tokens(server, direct):
    ids = direct.tokenize("fox")
    body = {"prompt": ["The", [ids[0], " dog"]], "n_cmpl": 2, "n_predict": 2, "return_tokens": True}
    replies = server.post("/completion", body | {"logit_bias": [[7, 200], [8, 100]], "n_probs": 1})
    assert [(reply["index"], reply["tokens"]) for reply in replies] == [(i, [7, 7]) for i in range(4)]
    assert replies[2]["prompt"] == direct.detokenize(ids[:1]) + " dog"
    assert replies[0]["completion_probabilities"][0]["id"] == 7
    assert server.post("/completion", body | {"logit_bias": {"7": False, "8": 100}})[0]["tokens"] == [8, 8]
    pieces = server.tokenize("", "a鬱", with_pieces=True)
    assert [piece["piece"] for piece in pieces] == ["a", [0xE9], [0xAC], [0xB1]]
    props = server.client.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == direct.context and "im_start" in props["chat_template"]


def test_infill_as_llama_vim_asks(server, coder):
    body = {"model": coder, "id_slot": 0, "input_prefix": "a\n", "input_suffix": "\nb", "prompt": "  c", "n_predict": 5}
    body |= {"input_extra": [{"text": "<|file_sep|>", "time": [1, 2], "filename": "x.py"}], "stop": [], "seed": 1}
    body |= {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500}
    reply = server.post("/infill", body)
    project = "<|repo_name|>myproject\n<|file_sep|>x.py\n<|file_sep|><|file_sep|>filename\n"
    assert reply["prompt"].endswith(project + "<|fim_prefix|>a\n<|fim_suffix|>\nb<|fim_middle|>  c")
    assert reply["tokens_evaluated"] > len(server.tokenize(coder, reply["prompt"])), "a file's text stays text"
    assert reply["content"] and reply["timings"]["predicted_n"] == 5
    lines = body | {"grammar": 'root ::= "x\\n   y\\n z\\n"', "n_predict": 128}
    for indent, limit, text in ((2, 10**6, "x\n   y\n "), (0, 1e-6, "x\n")):
        reply = server.post("/infill", lines | {"n_indent": indent, "t_max_predict_ms": limit})
        assert (reply["content"], reply["stop_type"], reply["has_new_line"]) == (text, "limit", True)
    warming = body | {"n_predict": 0, "samplers": [], "response_fields": [""]}
    assert server.post("/infill", warming) == {}


def test_a_stop_string_may_spell_a_control_token(server, model):
    (control,) = server.tokenize(model, "<|im_start|>")
    body = {"prompt": "Hi", "n_predict": 3, "logit_bias": [[control, 100]]}
    for stop, count in (("<|im_start|>", 1), ("<|im_start|>" * 2, 2)):
        reply = server.post("/completion", body | {"stop": [stop]})
        assert (reply["content"], reply["stopping_word"], reply["tokens_predicted"]) == ("", stop, count)
    reply = server.post("/completion", body | {"stop": ["im_start"]})
    assert (reply["content"], reply["stop_type"]) == ("", "limit")


def test_a_saved_slot_outlives_its_process(server, model):
    body = {"prompt": "Saved: " + TEXT * 9, "n_predict": 4, "id_slot": 3, "temperature": 0}
    first = server.post("/completion", body)
    saved = server.post("/slots/3?action=save", {"filename": "fox.bin"})
    assert server.post("/slots/3?action=erase", b"")["n_erased"] == saved["n_saved"] + 1
    server.refused(server.send("/slots/3?action=save", {"filename": "fox.bin"}))
    server.post("/api/generate", {"model": model, "keep_alive": 0})
    restored = server.post("/slots/0?action=restore", {"filename": "fox.bin"})
    assert (restored["n_restored"], restored["n_read"]) == (saved["n_saved"], saved["n_written"])
    again = server.post("/completion", body)
    blocks = first["tokens_evaluated"] // 16 * 16  # the file does not say where the prompt ended and the reply began
    assert (again["content"], again["tokens_cached"], first["id_slot"]) == (first["content"], blocks, 3)


def test_embeddings_in_every_dialect(server, embedder):
    with puna.load(embedder, threads=1) as direct:
        (raw,) = direct.embed(TEXT, normalize=False)
        ids = direct.tokenize(TEXT, add_special=True)
    body = {"model": embedder}
    unit = raw / math.hypot(*raw)
    assert server.post("/api/embeddings", body | {"prompt": TEXT})["embedding"] == pytest.approx(raw)
    assert server.post("/embedding", body | {"content": TEXT})[0]["embedding"][0] == pytest.approx(unit)
    assert server.post("/v1/embeddings", body | {"input": [ids]})["data"][0]["embedding"] == pytest.approx(unit)
    (scaled,) = server.post("/embedding", body | {"content": TEXT, "embd_normalize": 0})[0]["embedding"]
    assert scaled == pytest.approx(raw * 32760 / abs(raw).max(), rel=1e-5)
    short = server.post("/api/embed", body | {"input": TEXT, "dimensions": 4})
    assert short["embeddings"][0] == pytest.approx(raw[:4] / math.hypot(*raw[:4]))
    assert short["prompt_eval_count"] == len(ids)
    assert server.post("/api/embed", body)["embeddings"] == []
    assert "dimensions" in server.refused(server.send("/v1/embeddings", body | {"input": TEXT, "dimensions": 9999}))


def test_ids_to_embed_are_refused_from_openais_library(openai_client, embedder):
    for ids in ([5, 6], [[5, 6]]):
        with pytest.raises(openai.BadRequestError, match="tiktoken"):
            openai_client.embeddings.create(model=embedder, input=ids)


def test_null_leaves_a_field_out_at_any_depth_but_stays_in_a_schema(server, model):
    call = {"type": None, "function": {"name": "f", "arguments": {"a": None}}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "done"}]
    assert '{"a": null}' in server.post("/apply-template", {"messages": messages})["prompt"]
    options = dict.fromkeys(["num_gpu", "num_thread", "tfs_z"])
    body = {"model": model, "messages": HI, "options": options, "format": {"const": None}, "stream": False}
    assert server.post("/api/chat", body)["message"]["content"] == "null"


def test_the_javascript_clients(base_url, model, embedder):
    if not shutil.which("node") or not (JAVASCRIPT / "node_modules").is_dir():
        pytest.skip("needs node, and `npm install` in tests/server/javascript")
    done = subprocess.run(["node", JAVASCRIPT / "smoke.mjs", base_url, model, embedder], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
