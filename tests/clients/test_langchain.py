import operator
from functools import reduce

import numpy as np
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.utils import get_tokenizer
from support.errands import CALLER, CHAT, EMBEDDER, FORECAST, ORDER, QUESTION, TEXTS, THINKER, WEATHER, Payment


def chat_model(api, url, model):
    common = {"model": model, "temperature": 0}
    if api == "ollama":
        return ChatOllama(base_url=url, **common, validate_model_on_init=True, reasoning=model == THINKER or None)
    if api == "anthropic":
        return ChatAnthropic(base_url=url, api_key="unused", **common, max_tokens=5 if model == THINKER else None)
    responses = api == "responses"
    return ChatOpenAI(base_url=f"{url}/v1", api_key="unused", **common, stream_usage=True, use_responses_api=responses)


@pytest.fixture(params=["openai", "responses", "ollama", "anthropic"])
def api(request):
    return request.param


@pytest.fixture(params=["invoke", "ainvoke", "stream", "astream"])
def ask(request, wait):
    def ask(model, messages):
        match request.param:
            case "invoke":
                return model.invoke(messages)
            case "ainvoke":
                return wait(model.ainvoke(messages))
            case "stream":
                return reduce(operator.add, model.stream(messages))
            case "astream":
                return reduce(operator.add, wait(model.astream(messages)))

    return ask


def test_chat(api, ask, base_url, answer):
    reply = ask(chat_model(api, base_url, CHAT), QUESTION)
    assert reply.text == answer.text
    assert reply.usage_metadata["input_tokens"] == answer.usage.prompt_tokens
    assert reply.usage_metadata["output_tokens"] == answer.usage.completion_tokens


def test_a_tool_round_trip(api, ask, base_url, weather, cities):
    weather = tool(weather)
    messages = [HumanMessage(WEATHER)]
    model = chat_model(api, base_url, CALLER).bind_tools([weather])
    reply = ask(model, messages)
    reply = ask(model, [*messages, reply, *map(weather.invoke, reply.tool_calls)])
    assert cities == ["Paris"] and FORECAST in reply.text


@pytest.mark.parametrize("api", ["responses", "ollama", "anthropic"])  # ChatOpenAI reads none from a chat completion
def test_reasoning(api, ask, base_url, reasoning):
    model = chat_model(api, base_url, THINKER)
    reply = ask(model.bind(reasoning={"summary": "auto"}) if api == "responses" else model, QUESTION)
    assert [block["reasoning"] for block in reply.content_blocks] == [reasoning]


def test_structured_output(api, base_url):
    assert chat_model(api, base_url, CHAT).with_structured_output(Payment).invoke(ORDER).euros == 12


def test_a_text_model(base_url, answer):
    assert OllamaLLM(base_url=base_url, model=CHAT, temperature=0).invoke(QUESTION) == answer.text


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_embeddings(api, base_url, vectors, wait):
    if api == "ollama":
        model = OllamaEmbeddings(base_url=base_url, model=EMBEDDER)
    else:
        model = OpenAIEmbeddings(
            base_url=f"{base_url}/v1", api_key="unused", model=EMBEDDER, check_embedding_ctx_length=False
        )
    assert np.array(model.embed_documents(TEXTS)) == vectors
    assert np.array([wait(model.aembed_query(text)) for text in TEXTS]) == vectors


def test_the_ids_of_openais_tokenizer_are_refused(base_url):
    """These few ids are all within the model's vocabulary, where they spell something else."""
    get_tokenizer()  # loads the copy of OpenAI's vocabulary that LlamaIndex ships, which tiktoken then keeps
    model = OpenAIEmbeddings(base_url=f"{base_url}/v1", api_key="unused", model=EMBEDDER)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        model.embed_query("the cat")
