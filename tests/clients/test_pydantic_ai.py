import numpy as np
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, Embedder, ModelRequest, NativeOutput
from pydantic_ai.direct import model_request
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.ollama import OllamaModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider
from support.errands import CALLER, CHAT, EMBEDDER, FORECAST, ORDER, QUESTION, TEXTS, THINKER, WEATHER, Payment

MODELS = {
    "openai": OpenAIChatModel,
    "responses": OpenAIResponsesModel,
    "ollama": OllamaModel,
    "anthropic": AnthropicModel,
}


@pytest.fixture(params=MODELS)
def api(request):
    return request.param


@pytest.fixture
def provider(api, base_url):
    if api == "anthropic":
        return AnthropicProvider(base_url=base_url, api_key="unused")
    return (OllamaProvider if api == "ollama" else OpenAIProvider)(base_url=f"{base_url}/v1", api_key="unused")


@pytest.fixture
def agent(api, provider):
    # For later versions of Anthropic's API, Pydantic AI leaves the temperature out.
    settings = {"temperature": 0, "extra_headers": {"anthropic-version": "2023-06-01"}}
    return lambda model, **options: Agent(MODELS[api](model, provider=provider), model_settings=settings, **options)


@pytest.fixture(params=["whole", "stream"])
def run(request, wait):
    """An agent's output and usage."""

    async def run(agent, prompt):
        if request.param == "whole":
            result = await agent.run(prompt)
            return result.output, result.usage
        async with agent.run_stream(prompt) as result:
            return await result.get_output(), result.usage

    return lambda agent, prompt: wait(run(agent, prompt))


def test_chat(agent, run, answer):
    text, usage = run(agent(CHAT), QUESTION)
    assert text == answer.text
    assert (usage.input_tokens, usage.output_tokens) == (answer.usage.prompt_tokens, answer.usage.completion_tokens)


def test_a_second_turn(agent, answer):
    chat = agent(CHAT)
    first = chat.run_sync(QUESTION)
    assert first.output == answer.text
    assert "Rome" in chat.run_sync("What is the capital of Italy?", message_history=first.all_messages()).output


def test_a_tool_round_trip(agent, run, weather, cities):
    text, _ = run(agent(CALLER, tools=[weather]), WEATHER)
    assert cities == ["Paris"] and FORECAST in text


def test_reasoning(agent, reasoning, wait):
    asked = [ModelRequest.user_text_prompt(QUESTION)]
    settings = {"max_tokens": 5, "openai_reasoning_summary": "auto"}
    assert wait(model_request(agent(THINKER).model, asked, model_settings=settings)).thinking == reasoning


def test_output_through_a_tool(agent, run):
    payment, _ = run(agent(CHAT, output_type=Payment), ORDER)
    assert payment.euros == 12


@pytest.mark.parametrize("api", ["openai", "responses", "ollama"])
def test_native_output(agent, run):
    payment, _ = run(agent(CHAT, output_type=NativeOutput(Payment)), ORDER)
    assert payment.euros == 12


@pytest.mark.parametrize("api", ["openai", "responses"])  # Ollama's provider never says that one is not
def test_a_schema_that_is_not_strict_may_have_a_set(agent):
    class Amounts(BaseModel):
        euros: set[int]

    assert 12 in agent(CHAT, output_type=NativeOutput(Amounts)).run_sync(ORDER).output.euros


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_embeddings(provider, vectors, wait):
    result = wait(Embedder(OpenAIEmbeddingModel(EMBEDDER, provider=provider)).embed_documents(TEXTS))
    assert np.array(result.embeddings) == vectors
