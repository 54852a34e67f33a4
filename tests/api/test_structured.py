"""Constraints, tools and reasoning, on models with random weights: only the guidance can make their output right."""

import asyncio
import datetime
import json
import re
from typing import Literal

import pydantic
import pytest
from support.command import puna_command
from support.tiny import long, tiny
from support.vocabularies import CHAT_TEMPLATE

import puna

THINKING = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
REPEATS = r"(ab(c|d)(, |; )forced words ){6}[0-9]{3}"


class Lamp(pydantic.BaseModel):
    on: bool
    colour: Literal["red", "green"]


def dim(level: Literal[1, 2]):
    """Dim."""


@pytest.fixture(scope="module")
def model():
    with puna.load(long("llama").gguf) as model:
        yield model


@pytest.fixture(scope="module")
def thinker():
    with puna.load(tiny("llama").gguf, chat_template=THINKING) as model:
        yield model


def test_each_choice_is_parsed(model):
    reply = model.chat("Hi", schema=Lamp, n=4, seed=1, temperature=5)
    assert {(type(choice.parsed), choice.finish_reason) for choice in reply.choices} == {(Lamp, "stop")}
    assert len({choice.text for choice in reply.choices}) > 1
    assert asyncio.run(model.achat("Hi", schema=Lamp, seed=1, temperature=5)).parsed == reply.parsed


def test_the_limit_cuts_forced_text_and_not_a_complete_answer(model):
    whole = model.generate("Hi", grammar='root ::= "🦒 is a giraffe"')
    assert (whole.text, whole.finish_reason) == ("🦒 is a giraffe", "stop")
    for limit, reason in ((len(whole.tokens), "stop"), (3, "length")):
        reply = model.generate("Hi", grammar='root ::= "🦒 is a giraffe"', max_tokens=limit)
        assert (reply.tokens, reply.finish_reason) == (whole.tokens[:limit], reason)
    assert model.generate("Hi", regex="red green", stop="d g").text == "re"


@pytest.mark.parametrize("name", ["llama", "qwen3next"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"repeat_penalty": 1.1}, {"mirostat": 2}])
def test_speculation_and_logprobs_change_no_token(name, options):
    path = tiny(name).gguf
    found = set()
    for settings in ({"speculate": False}, {}, {"draft": path}):
        with puna.load(path, **settings) as model:
            for regex in (REPEATS, "[a-d]{40}"):
                for logprobs in (None, 1):
                    reply = model.generate("abc", regex=regex, seed=3, logprobs=logprobs, **options)
                    assert re.fullmatch(regex, reply.text)
                    assert len(reply.logprobs) == len(reply.tokens) * bool(logprobs)
                    found.add(tuple(reply.tokens))
    assert len(found) == 2


def test_guided_and_free_requests_share_steps(model):
    calls = [{"regex": REPEATS}, {"max_tokens": 30}, {"schema": Lamp}, {"regex": "[a-d]{40}"}]

    async def together():
        return await asyncio.gather(*(model.agenerate("abc", seed=2, **options) for options in calls))

    alone = [model.generate("abc", seed=2, **options).tokens for options in calls]
    assert [reply.tokens for reply in asyncio.run(together())] == alone


def test_a_call_and_its_result(model):
    messages = [{"role": "user", "content": "Hi"}]
    options = {"tools": [dim], "parallel_tool_calls": False, "seed": 1}
    reply = model.chat(messages, tool_choice="required", **options)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name, list(call.arguments)) == ("", "tool_calls", "dim", ["level"])
    pieces = model.chat(messages, tool_choice=dim, stream=True, **options)
    assert json.loads("".join(delta.arguments for piece in pieces for delta in piece.tool_calls)) == call.arguments
    messages += [reply.message, call.message("Dimmed.")]
    prompt = model.apply_template(messages, tools=[dim])
    assert json.dumps(call.arguments) in prompt and "Dimmed." in prompt
    result = call.message({"é": [datetime.date(2024, 5, 1), None]})
    assert result == {"role": "tool", "tool_call_id": call.id, "content": '{"é":["2024-05-01",null]}'}
    with pytest.raises(puna.RequestError, match="the result of dim"):
        call.message(object())


@pytest.mark.parametrize("budget", [0, 5])
def test_a_constraint_starts_after_the_budget(thinker, budget):
    reply = thinker.chat("Hi", schema=Lamp, reasoning_budget=budget, reasoning_message="So.", seed=1)
    assert reply.reasoning.endswith("So.") and (reply.reasoning == "So.") == (budget == 0)
    assert isinstance(reply.parsed, Lamp)


def test_reasoning_that_the_prompt_opened(thinker):
    on, off = (thinker.chat("Hi", reasoning=on, max_tokens=30, seed=1, ignore_eos=True) for on in (True, False))
    assert (bool(on.reasoning), on.text, off.reasoning, bool(off.text)) == (True, "", "", True)


@pytest.mark.parametrize(
    "options",
    [
        {"schema": {"type": "colour"}},
        {"schema": "json", "regex": "a"},
        {"regex": 5},
        {"grammar": "root ::= missing"},
        {"reasoning": "high"},
        {"reasoning_budget": -1},
        {"suffix": "a"},
        {"tools": [dim], "tool_choice": "required", "regex": "a"},
    ],
)
def test_bad_options_fail_only_their_call(model, options):
    with pytest.raises(puna.RequestError):
        model.chat("Hi", **options)
    assert model.chat("Hi", regex="ok").text == "ok"


def test_the_command_line(tmp_path):
    path = long("llama").gguf
    tools = tmp_path / "tools.json"
    tools.write_text(json.dumps([{"name": "go", "parameters": {"properties": {}}}]), encoding="utf-8-sig")
    flags = ["--tools", f"@{tools}", "--tool-choice", "go", "--no-parallel-tool-calls", "--chat-template", "chatml"]
    assert json.loads(puna_command("run", path, "Hi", *flags)[0]) | {"id": 0} == {
        "id": 0,
        "name": "go",
        "arguments": {},
    }
    flags = ["--schema", '{"const": 7}', "--reasoning-budget", 0, "--reasoning-message", "So."]
    assert puna_command("run", path, "Hi", "--chat-template", THINKING, *flags) == ("7\n", "So.\n")
