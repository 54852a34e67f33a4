import numpy as np
import pytest
from llama_index.core import Document, PromptTemplate, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.ollama import Ollama
from llama_index.llms.openai_like import OpenAILike, OpenAILikeResponses
from support.errands import CALLER, CHAT, EMBEDDER, FORECAST, ORDER, QUESTION, TEXTS, THINKER, WEATHER, Payment


def llm(api, url, model):
    if api == "ollama":
        return Ollama(base_url=url, model=model, temperature=0)
    common = {"api_base": f"{url}/v1", "api_key": "unused", "temperature": 0, "is_function_calling_model": True}
    if api == "responses":
        return OpenAILikeResponses(model=model, **common)
    return OpenAILike(model=model, is_chat_model=True, **common)


def embedding(api, url):
    if api == "ollama":
        return OllamaEmbedding(base_url=url, model_name=EMBEDDER)
    return OpenAILikeEmbedding(api_base=f"{url}/v1", api_key="unused", model_name=EMBEDDER)


@pytest.fixture(params=["openai", "responses", "ollama"])
def api(request):
    return request.param


def test_chat(api, base_url, answer, wait):
    model = llm(api, base_url, CHAT)
    messages = [ChatMessage(QUESTION)]
    assert model.chat(messages).message.content == wait(model.achat(messages)).message.content == answer.text
    assert "".join(part.delta or "" for part in model.stream_chat(messages)) == answer.text
    assert "".join(part.delta or "" for part in wait(wait(model.astream_chat(messages)))) == answer.text
    assert model.complete(QUESTION).text == answer.text


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_usage(api, base_url, answer):
    raw = dict(llm(api, base_url, CHAT).chat([ChatMessage(QUESTION)]).raw)
    assert dict(raw["usage"])["total_tokens"] == answer.usage.prompt_tokens + answer.usage.completion_tokens


@pytest.mark.parametrize("streaming", [False, True])
def test_an_agent(api, streaming, base_url, weather, cities, wait):
    async def run():
        return await FunctionAgent(llm=llm(api, base_url, CALLER), tools=[weather], streaming=streaming).run(WEATHER)

    assert FORECAST in str(wait(run())) and cities == ["Paris"]


def test_reasoning(api, base_url, reasoning):
    blocks = llm(api, base_url, THINKER).chat([ChatMessage(QUESTION)]).message.blocks
    assert [block.content for block in blocks if block.block_type == "thinking"] == [reasoning]


def test_structured_output(api, base_url):
    assert llm(api, base_url, CHAT).structured_predict(Payment, PromptTemplate(ORDER)).euros == 12


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_embeddings(api, base_url, vectors, wait):
    model = embedding(api, base_url)
    assert np.array(model.get_text_embedding_batch(TEXTS)) == vectors
    assert np.array([wait(model.aget_query_embedding(text)) for text in TEXTS]) == vectors


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_an_index_answers_from_the_right_document(api, base_url):
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in TEXTS], embed_model=embedding(api, base_url)
    )
    reply = index.as_query_engine(llm=llm(api, base_url, CHAT), similarity_top_k=1).query(QUESTION)
    assert [node.text for node in reply.source_nodes] == TEXTS[-1:] and "Paris" in reply.response
