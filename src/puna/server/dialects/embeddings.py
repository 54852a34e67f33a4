"""Embedding and reranking in every dialect."""

import base64
import struct
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import asdict

from puna.errors import RequestError
from puna.server.dialects import chats, common, ollama
from puna.server.fields import Count, Fields, Positive
from puna.server.messages import Embeddings, EmbedInputs, Json, Prompt, Rerank, RerankScores
from puna.server.request_context import RequestContext, route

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


class Encoding(Fields):
    """Each server has its own way to ask that long texts be cut. OpenAI's and llama-server's refuse them, as we do."""

    truncate: bool | Literal["END", "end", "NONE", "none"] = False  # the words are Cohere's and NVIDIA's
    truncation: bool = False  # Jina's and Voyage's
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] = 0  # vLLM's; -1 is the model's limit
    prompt_name: str | None = None

    refused = {"truncation_side": ("right",), "truncation_direction": ("right", "Right")}

    def input_options(self) -> Json:
        return {
            "truncate": self.truncate in (True, "END", "end") or self.truncation or self.truncate_prompt_tokens != 0,
            "max_length": max(self.truncate_prompt_tokens, 0) or None,
            "prompt_name": self.prompt_name,
        }


class OpenAI(Encoding):
    model: str = ""
    input: Input | None = None
    content: Input | None = None  # llama-server's name for it
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embd_normalize: Annotated[int, msgspec.Meta(ge=-1, le=64)] = 2


class Ollama(ollama.ModelRequest):
    input: str | Annotated[list[str], msgspec.Meta(max_length=MAX_TEXTS)] = []
    prompt: str = ""  # the older route's name for it; the two routes are easily mixed up
    truncate: bool = True
    dimensions: Annotated[int, msgspec.Meta(ge=0)] = 0
    prompt_name: str | None = None

    def call(self, norm: int) -> EmbedInputs:
        if self.input and self.prompt:
            raise RequestError("input and prompt both hold text to embed; give only one")
        given = self.input or self.prompt or []
        return EmbedInputs(
            inputs=[given] if isinstance(given, str) else [*given],
            truncate=self.truncate,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions or None,
            norm=norm,
            context=self.options.num_ctx,
        )


class OldOllama(Ollama):
    truncate: bool = False  # Ollama refuses a long text on this route


class Ranking(Encoding, kw_only=True):
    query: str | Item
    documents: Annotated[list[str | Item], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    model: str = ""
    top_n: Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count = 0  # Cohere's, whose server also cuts whatever else does not fit


def _truncated(result: Embeddings | RerankScores) -> Json:
    """The field that says what was cut, if anything was."""
    cut = [{"index": index, "dropped_tokens": count} for index, count in result.truncated.items()]
    return {"truncated": cut} if cut else {}


def _floats(row: bytes) -> msgspec.Raw:
    """As JSON, which takes less memory than Python's numbers."""
    return msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{len(row) // 4}f", row)))


def _base64(row: bytes) -> str:
    return base64.b64encode(row).decode()


async def _written(
    ctx: RequestContext, vectors: Embeddings, write: Callable[[bytes], object] = _floats
) -> list[object]:
    return await ctx.work(list, map(write, vectors.rows))


def _plain(item: str | Item) -> str | Json:
    return item if isinstance(item, str) else item.plain()


def _inputs(given: Input) -> list[Prompt | Json]:
    listed = [given] if isinstance(given, str | Item) else given
    if any(isinstance(x, int) for x in listed) and any(isinstance(x, Item) for x in listed):
        raise RequestError("input mixes token ids with objects; put the ids of each text in a list")
    return [*common.prompts_of([_plain(x) if isinstance(x, Item) else x for x in listed])]


async def _vectors(ctx: RequestContext, body: OpenAI) -> tuple[list[object], Embeddings]:
    if (given := body.content if body.input is None else body.input) is None:
        raise RequestError("there is nothing to embed; set the field input")
    if len(inputs := await ctx.work(_inputs, given)) > MAX_TEXTS:
        raise RequestError(f"input has {len(inputs)} texts; send up to {MAX_TEXTS} at once")
    # Nothing in the ids shows whose they are, and the model would read another vocabulary's as some other text.
    if any(isinstance(x, list) for x in inputs) and "OpenAI/" in ctx.request.headers.get("user-agent", ""):
        raise RequestError(
            "token ids from OpenAI's library are taken to be tiktoken's, not this model's; send text"
            " (in LangChain, set check_embedding_ctx_length=False), or send the model's own ids with another client"
        )
    call = EmbedInputs(inputs=inputs, dimensions=body.dimensions, norm=body.embd_normalize, **body.input_options())
    vectors = await ctx.ask(body.model, call, Embeddings)
    packed = body.encoding_format == "base64"
    return await _written(ctx, vectors, _base64 if packed else _floats), vectors


def _listing(ctx: RequestContext, model: str, result: Embeddings | RerankScores) -> Json:
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"object": "list", "model": model or ctx.loaded.model.name, "usage": usage} | _truncated(result)


async def openai_embeddings(ctx: RequestContext, body: OpenAI) -> Json:
    rows, vectors = await _vectors(ctx, body)
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
    return _listing(ctx, body.model, vectors) | {"data": data}


async def llama_embeddings(ctx: RequestContext, body: OpenAI) -> list[Json]:
    """The reply is a list, so each item says what it lost."""
    rows, vectors = await _vectors(ctx, body)
    return [
        common.stated(index=i, embedding=[row], dropped_tokens=vectors.truncated.get(i)) for i, row in enumerate(rows)
    ]


async def ollama_embed(ctx: RequestContext, body: Ollama) -> Json:
    vectors = await ctx.ask(body.model, body.call(norm=2), Embeddings, body.preferences)
    reply = {"model": body.model, "embeddings": await _written(ctx, vectors), "prompt_eval_count": vectors.tokens}
    return reply | _truncated(vectors) | ollama.durations(ctx)


async def ollama_embeddings(ctx: RequestContext, body: OldOllama) -> Json:
    """The older route, whose vector is not normalized."""
    call = body.call(norm=-1)
    if len(call.inputs) > 1:
        raise RequestError(f"input has {len(call.inputs)} texts, but this route gives one vector; use /api/embed")
    vectors = await ctx.ask(body.model, call, Embeddings, body.preferences)
    return {"embedding": _floats(b"".join(vectors.rows))} | _truncated(vectors)


async def rerank(ctx: RequestContext, body: Ranking) -> Json:
    options = body.input_options()
    if body.max_tokens_per_doc:
        options |= {"truncate": True, "max_document_length": body.max_tokens_per_doc}
    call = Rerank(query=_plain(body.query), documents=await ctx.work(list, map(_plain, body.documents)), **options)
    found = await ctx.ask(body.model, call, RerankScores)
    given = [{"text": x} if isinstance(x, str) else common.stated(**asdict(x)) for x in body.documents]
    results = [
        common.stated(index=i, relevance_score=score, document=given[i] if body.return_documents else None)
        for i, score in sorted(enumerate(found.scores), key=lambda pair: -pair[1])[: body.top_n]
    ]
    return _listing(ctx, body.model, found) | {"results": results}


routes = [
    route("POST", "/v1/embeddings", openai_embeddings),
    route("POST", "/embedding", llama_embeddings),
    route("POST", "/embeddings", llama_embeddings),
    route("POST", "/api/embed", ollama_embed),
    route("POST", "/api/embeddings", ollama_embeddings),
    *(route("POST", path, rerank) for path in ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking")),
]
