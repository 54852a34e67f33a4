"""Embedding and reranking in every dialect."""

import asyncio
import base64
import struct
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import asdict

from puna.errors import RequestError
from puna.server.dialects import chats, common, ollama
from puna.server.engines.messages import Embed, Json, Prompt, Rerank, Scores, Vectors
from puna.server.exchange import Exchange, route
from puna.server.fields import Fields, Positive

MAX_TEXTS = 1 << 15  # some libraries send all their documents at once


class Item(Fields):
    """Jina's form, which the makers of Qwen3-VL's embedder and reranker share."""

    text: str | None = None
    image: str | list[str] | None = None
    instruction: str | None = None
    prompt_string: str | None = None  # llama-server's names for the first two
    multimodal_data: list[str] | None = None

    def plain(self) -> Json:
        if None not in (self.text, self.prompt_string) or None not in (self.image, self.multimodal_data):
            raise RequestError("prompt_string is text and multimodal_data is image; give only one of a pair")
        images = [self.image] if isinstance(self.image, str) else self.image or self.multimodal_data or []
        text = self.prompt_string if self.text is None else self.text
        return {"text": text, "image": list(map(chats.data_url, images)), "instruction": self.instruction}


Input = str | Item | list[str | Item | int | list[int]]


class OpenAI(Fields):
    model: str = ""
    input: Input | None = None
    content: Input | None = None  # llama-server's name for it
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embd_normalize: Annotated[int, msgspec.Meta(ge=-1, le=64)] = 2


class Ollama(ollama.ModelRequest):
    input: str | Annotated[list[str], msgspec.Meta(max_length=MAX_TEXTS)] = []
    truncate: bool = True
    dimensions: Annotated[int, msgspec.Meta(ge=0)] = 0


class OldOllama(ollama.ModelRequest):
    prompt: str = ""


class Ranking(Fields):
    query: str | Item
    documents: Annotated[list[str | Item], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    model: str = ""
    top_n: Positive | None = None
    return_documents: bool = False


def _floats(row: bytes) -> msgspec.Raw:
    """As JSON, which takes less memory than Python's numbers."""
    return msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{len(row) // 4}f", row)))


def _base64(row: bytes) -> str:
    return base64.b64encode(row).decode()


async def _written(vectors: Vectors, write: Callable[[bytes], object] = _floats) -> list[object]:
    """In a thread, since many vectors would hold up other clients."""
    return await asyncio.to_thread(list, map(write, vectors.rows))


def _plain(item: str | Item) -> str | Json:
    return item if isinstance(item, str) else item.plain()


def _inputs(given: Input) -> list[Prompt | Json]:
    listed = [given] if isinstance(given, str | Item) else given
    if any(isinstance(x, int) for x in listed) and any(isinstance(x, Item) for x in listed):
        raise RequestError("input mixes token ids with objects; put the ids of each text in a list")
    return [*common.prompts_of([_plain(x) if isinstance(x, Item) else x for x in listed])]


async def _vectors(exchange: Exchange, body: OpenAI) -> tuple[list[object], int]:
    if (given := body.content if body.input is None else body.input) is None:
        raise RequestError("there is nothing to embed; set the field input")
    if len(inputs := _inputs(given)) > MAX_TEXTS:
        raise RequestError(f"input has {len(inputs)} texts; send up to {MAX_TEXTS} at once")
    # Nothing in the ids shows whose they are, and the model would read another vocabulary's as some other text.
    if any(isinstance(x, list) for x in inputs) and "OpenAI/" in exchange.request.headers.get("user-agent", ""):
        raise RequestError(
            "token ids from OpenAI's library are taken to be tiktoken's, not this model's; send text"
            " (in LangChain, set check_embedding_ctx_length=False), or send the model's own ids with another client"
        )
    call = Embed(inputs=inputs, dimensions=body.dimensions, norm=body.embd_normalize)
    vectors, packed = await exchange.ask(body.model, call, Vectors), body.encoding_format == "base64"
    return await _written(vectors, _base64 if packed else _floats), vectors.tokens


def _listing(exchange: Exchange, model: str, tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model or exchange.resident.model.name, "usage": usage}


async def openai_embeddings(exchange: Exchange, body: OpenAI) -> Json:
    rows, tokens = await _vectors(exchange, body)
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
    return _listing(exchange, body.model, tokens) | {"data": data}


async def llama_embeddings(exchange: Exchange, body: OpenAI) -> list[Json]:
    rows, _ = await _vectors(exchange, body)
    return [{"index": i, "embedding": [row]} for i, row in enumerate(rows)]


async def ollama_embed(exchange: Exchange, body: Ollama) -> Json:
    texts = [body.input] if isinstance(body.input, str) and body.input else list(body.input)
    call = Embed(
        inputs=[*texts], truncate=body.truncate, dimensions=body.dimensions or None, context=body.options.num_ctx
    )
    vectors = await exchange.ask(body.model, call, Vectors, body.wishes)
    reply = {"model": body.model, "embeddings": await _written(vectors), "prompt_eval_count": vectors.tokens}
    return reply | ollama.durations(exchange)


async def ollama_embeddings(exchange: Exchange, body: OldOllama) -> Json:
    """The older route, whose vector is not normalized."""
    call = Embed(inputs=[body.prompt] if body.prompt else [], norm=-1, context=body.options.num_ctx)
    vectors = await exchange.ask(body.model, call, Vectors, body.wishes)
    return {"embedding": _floats(b"".join(vectors.rows))}


async def rerank(exchange: Exchange, body: Ranking) -> Json:
    call = Rerank(query=_plain(body.query), documents=list(map(_plain, body.documents)))
    found = await exchange.ask(body.model, call, Scores)
    given = [{"text": x} if isinstance(x, str) else common.stated(**asdict(x)) for x in body.documents]
    results = [
        common.stated(index=i, relevance_score=score, document=given[i] if body.return_documents else None)
        for i, score in sorted(enumerate(found.scores), key=lambda pair: -pair[1])[: body.top_n]
    ]
    return _listing(exchange, body.model, found.tokens) | {"results": results}


routes = [
    route("POST", "/v1/embeddings", openai_embeddings),
    route("POST", "/embedding", llama_embeddings),
    route("POST", "/embeddings", llama_embeddings),
    route("POST", "/api/embed", ollama_embed),
    route("POST", "/api/embeddings", ollama_embeddings),
    *(route("POST", path, rerank) for path in ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking")),
]
