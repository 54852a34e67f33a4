import json

import litellm
import numpy as np
import pytest
from pydantic import TypeAdapter
from support.errands import (
    CALLER,
    CHAT,
    EMBEDDER,
    FORECAST,
    ORDER,
    QUESTION,
    RERANKER,
    TEXTS,
    THINKER,
    WEATHER,
    Payment,
)

import puna


@pytest.fixture(autouse=True)
def ollama_address(base_url, monkeypatch):
    """LiteLLM looks a model up at this address, whatever `api_base` is."""
    monkeypatch.setenv("OLLAMA_API_BASE", base_url)


@pytest.fixture(params=["openai", "ollama_chat", "anthropic"])
def api(request):
    return request.param


@pytest.fixture
def at(api, base_url):
    """The arguments that name one of the server's models."""
    address = f"{base_url}/v1" if api == "openai" else base_url
    return lambda model: {"model": f"{api}/{model}", "api_base": address, "api_key": "unused"}


@pytest.fixture(params=["whole", "async", "stream", "async stream"])
def ask(request, wait):
    def ask(**fields):
        fields["temperature"] = 0
        streamed = fields | {"stream": True, "stream_options": {"include_usage": True}}
        match request.param:
            case "whole":
                return litellm.completion(**fields)
            case "async":
                return wait(litellm.acompletion(**fields))
            case "stream":
                return litellm.stream_chunk_builder(list(litellm.completion(**streamed)))
            case "async stream":
                return litellm.stream_chunk_builder(wait(wait(litellm.acompletion(**streamed))))

    return ask


def user(text):
    return [{"role": "user", "content": text}]


def test_chat(at, ask, answer):
    reply = ask(**at(CHAT), messages=user(QUESTION))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (answer.text, "stop")
    assert reply.usage.prompt_tokens == answer.usage.prompt_tokens
    assert reply.usage.completion_tokens == answer.usage.completion_tokens


def test_a_tool_round_trip(at, ask, weather, cities):
    function = {"name": "weather", "description": weather.__doc__, "parameters": TypeAdapter(weather).json_schema()}
    fields = at(CALLER) | {"tools": [{"type": "function", "function": function}], "tool_choice": "auto"}
    (choice,) = (ask(**fields, messages=user(WEATHER))).choices
    (call,) = choice.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    reply = ask(**fields, messages=[*user(WEATHER), choice.message, result])
    assert (choice.finish_reason, cities) == ("tool_calls", ["Paris"]) and FORECAST in reply.choices[0].message.content


def test_reasoning(at, ask, reasoning):
    reply = ask(**at(THINKER), messages=user(QUESTION), max_tokens=5)
    assert reply.choices[0].message.reasoning_content == reasoning


@pytest.mark.parametrize("api", ["openai", "ollama_chat", "ollama", "anthropic"])
def test_structured_output(at):
    reply = litellm.completion(**at(CHAT), messages=user(ORDER), response_format=Payment, temperature=0)
    assert Payment.model_validate_json(reply.choices[0].message.content).euros == 12


@pytest.mark.parametrize("api", ["ollama_chat"])
def test_a_frequency_penalty_of_zero_is_none(at, answer):
    """It arrives as a repeat_penalty of 0."""
    reply = litellm.completion(**at(CHAT), messages=user(QUESTION), temperature=0, frequency_penalty=0)
    assert reply.choices[0].message.content == answer.text


@pytest.mark.parametrize("api", ["openai"])
def test_responses(at, answer):
    assert litellm.responses(**at(CHAT), input=QUESTION, temperature=0).output_text == answer.text


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_embeddings(at, vectors, wait):
    for reply in litellm.embedding(**at(EMBEDDER), input=TEXTS), wait(litellm.aembedding(**at(EMBEDDER), input=TEXTS)):
        assert np.array([row["embedding"] for row in reply.data]) == vectors


@pytest.mark.parametrize("api", ["hosted_vllm"])
def test_reranking(at):
    results = litellm.rerank(**at(RERANKER), query=QUESTION, documents=TEXTS).results
    with puna.load(RERANKER, threads=1) as model:
        expected = dict(enumerate(model.rerank(QUESTION, TEXTS).tolist()))
    assert {result["index"]: result["relevance_score"] for result in results} == expected
