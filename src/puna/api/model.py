"""A loaded model, as users see it. The work is done by its `Runtime`."""

import os
import reprlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

import msgspec

from puna.api.adapters import Adapter, Choice
from puna.api.encoding import EmbedKeywords, Floats, Item, RerankKeywords, embeddings, scores
from puna.api.prompts import Input, Messages
from puna.api.replies import Reply, collect, gather, scored
from puna.api.requests import answer, checked_salt, completion, rendered
from puna.api.runtime import Runtime
from puna.api.truncation import without_end
from puna.engine.messages import Restore, Save, Score, TokenizedPrompt
from puna.errors import RequestError
from puna.graph.step import MAX_RUNS
from puna.nn import Task
from puna.options.generation import ChatKeywords, GenerateKeywords, TemplateKeywords, parse_options
from puna.options.table import documents
from puna.results import Logprob, Piece, Usage
from puna.state import saved
from puna.validation import check_path, checked

Pieces = Generator[Piece, None, None]
AsyncPieces = AsyncGenerator[Piece, None]
Pooling = Literal["mean", "cls", "last"]
Texts = Item | Sequence[Input | Item]


class Model:
    """Threads and asyncio tasks may share it; their calls run together, and none changes another's result.

    Methods that begin with `a` are the asyncio forms.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.plan = runtime.plan
        self.context = runtime.context
        self.tokenizer = runtime.prompts.tokenizer
        self.prompts = dict(runtime.sentences.prompts)  # Those that an embedding model declares, by name.
        self.embeds = runtime.prompts.task is Task.EMBED
        self.sees = runtime.prompts.images.vision is not None

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that apply where a call states none."""
        return msgspec.structs.asdict(parse_options({}, self._runtime.defaults, self.tokenizer.size))

    @property
    def adapters(self) -> list[Adapter]:
        """Those that it was loaded with, each with the scale that its calls use."""
        scales = self._runtime.adapter_scales.scales
        return [replace(adapter, scale=scale) for adapter, scale in zip(self._runtime.adapter_set.adapters, scales)]

    def with_adapters(self, choice: Choice) -> Self:
        """A view of this model whose calls use only these adapters: names or numbers, or a dict of those to scales.

        It costs nothing to make, and its calls run together with those of every other view.
        """
        return type(self)(self._runtime.with_adapters(choice))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the memory. Calls that are still running end with an error."""
        self._runtime.close()

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        return self.tokenizer.tokenize(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        return self.tokenizer.detokenize(ids, special=special)

    def truncate(self, ids: list[int], length: int) -> list[int]:
        """The tokens of a text to embed, cut to a length. They keep their closing tokens."""
        return without_end(ids, length, self._runtime.encoder.closing)

    @documents(GenerateKeywords)
    def generate(self, prompt: Input, **options: Unpack[GenerateKeywords]) -> Reply:
        """Continue a text, or some token ids, with no template."""
        return gather(self.stream(prompt, **options))

    @documents(GenerateKeywords)
    def stream(self, prompt: Input, **options: Unpack[GenerateKeywords]) -> Pieces:
        """`generate`, piece by piece. Leaving the loop stops the work."""
        return self._runtime.pieces(completion(self._runtime.prompts, prompt, options, self._runtime.defaults))

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatKeywords]) -> Reply: ...

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatKeywords]) -> Pieces: ...

    @documents(ChatKeywords)
    def chat(self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatKeywords]) -> Reply | Pieces:
        """Answer a conversation, or one user message, through the chat template. With `stream`, piece by piece."""
        pieces = self._runtime.pieces(answer(self._runtime.prompts, messages, options, self._runtime.defaults))
        return pieces if stream else gather(pieces)

    @documents(TemplateKeywords)
    def apply_template(self, messages: Messages, **options: Unpack[TemplateKeywords]) -> str:
        """The text of the prompt that `chat` would give the model."""
        return rendered(self._runtime.prompts, messages, options).text

    @documents(TemplateKeywords)
    def chat_tokens(self, messages: Messages, **options: Unpack[TemplateKeywords]) -> list[int]:
        """The tokens of that prompt, whether or not they fit the context."""
        return rendered(self._runtime.prompts, messages, options).tokens

    @overload
    def embed(self, texts: Texts, *, pooling: Pooling | None = None, **options: Unpack[EmbedKeywords]) -> Floats: ...

    @overload
    def embed(self, texts: Texts, *, pooling: Literal["none"], **options: Unpack[EmbedKeywords]) -> list[Floats]: ...

    def embed(self, texts: Texts, *, pooling: str | None = None, **options: Unpack[EmbedKeywords]) -> Any:
        """A row for each text, of length 1 if `normalize`. The pooling "none" gives each text a row for each token.

        A text may be a mapping with any of "text", "image" and "instruction", as in `rerank`.
        `dimensions` keeps only so many first numbers, which suits models that were trained for it.
        `truncate` cuts the end off a text that is longer than `context`, instead of refusing it.
        `max_length` takes the place of `context` for this call.
        `prompt` goes before each text. `prompt_name` picks one of `prompts` instead, such as "query".
        With `truncate` or `counts`, the result has `truncated`, the tokens dropped by each text's index, and `tokens`.
        """
        inputs = self._runtime.encoder.embedding(texts, pooling, options)
        return embeddings(self._runtime.encode(inputs), inputs, pooling, options)

    def rerank(self, query: Item, documents: Sequence[Item], **options: Unpack[RerankKeywords]) -> Floats:
        """A score for each document, higher for a better answer. A classifier gives a row of scores for each.

        `max_document_length` cuts each document to so many tokens. The rest is as in `embed`, for each pair.
        """
        inputs = self._runtime.encoder.ranking(query, documents, options)
        return scores(self._runtime.encode(inputs), inputs, options)

    def embed_tokens(self, text: Item) -> list[int]:
        """The tokens that `embed` reads for one text, whether or not they fit the context."""
        return self._runtime.encoder.text(text, self._runtime.encoder.prompt({})).tokens

    def rerank_tokens(self, query: Item, document: Item) -> list[int]:
        """The tokens that `rerank` reads for one document."""
        _, (pair, _) = self._runtime.encoder.pairs(query, [document], self._runtime.encoder.prompt({}))
        return pair.tokens

    def logits(self, tokens: Input, *, source: Input | None = None, images: Any = None) -> Floats:
        """The logits after each token. An encoder-decoder model reads `source` with its encoder."""
        return self._runtime.logits(Score(self._runtime.prompts.scored(tokens, source, images)))

    def predict(self, tokens: Input, *, start: int = 0, cache: bool = False, cache_salt: str | None = None) -> Floats:
        """`logits(tokens)[start:]`, with no others computed. With `cache`, a known beginning is not read again."""
        text = self._runtime.prompts.predicted(tokens)
        start = checked(start, int, "start")
        if not 0 <= start < len(text.tokens):
            raise RequestError(f"start must be from 0 to {len(text.tokens) - 1}, the last token's index, not {start}")
        return self._runtime.logits(
            Score(text, start, checked(cache, bool, "cache"), cache_salt=checked_salt(cache_salt))
        )

    def score(self, tokens: Input, *, logprobs: int = 0) -> list[Logprob]:
        """The log-probability of each token after the first, with `logprobs` alternatives."""
        text = self._runtime.prompts.predicted(tokens)
        return [each for rows in self._runtime.events(Score(text)) for each in scored(rows, text.tokens, logprobs)]

    def hidden_states(
        self, tokens: Input, layers: int | Sequence[int] | None = None, *, source: Input | None = None
    ) -> Floats:
        """[layer, token, column] for all layers or a list of them, and [token, column] for one.

        As in transformers, 0 is what the first layer is given, n what the nth gives, and the last is after the final
        norm. An encoder-decoder model gives its decoder's if there is a `source`, and otherwise its encoder's.
        """
        return self._runtime.hidden_states(tokens, layers, source)

    def save_state(
        self, path: str | os.PathLike[str], conversation: Input | Messages, *, cache_salt: str | None = None
    ) -> Usage:
        """Write the state after a text, some token ids or a list of messages, reading what is not cached."""
        is_chat = isinstance(conversation, Sequence) and any(isinstance(turn, Mapping) for turn in conversation[:1])
        prompts = self._runtime.prompts
        make: Callable[[Any], TokenizedPrompt] = prompts.history if is_chat else prompts.completion
        request = Save(make(conversation), cache_salt=checked_salt(cache_salt))
        file = _file(path)
        origin = self._runtime.state_origin()
        (state,) = self._runtime.events(request)
        saved.write(file, state.arrays, origin)
        return state.usage

    def load_state(self, path: str | os.PathLike[str], *, cache_salt: str | None = None) -> Usage:
        """Restore a saved state into the cache, so that a prompt which begins the same way is not read again."""
        file = _file(path)
        salt = checked_salt(cache_salt)
        (usage,) = self._runtime.events(Restore(saved.read(file, self._runtime.state_origin()), cache_salt=salt))
        return usage

    @documents(GenerateKeywords)
    async def agenerate(self, prompt: Input, **options: Unpack[GenerateKeywords]) -> Reply:
        """`generate`, for asyncio."""
        return gather(await collect(self.astream(prompt, **options)))

    @documents(GenerateKeywords)
    def astream(self, prompt: Input, *, interval: float = 0, **options: Unpack[GenerateKeywords]) -> AsyncPieces:
        """`stream`, for asyncio. With `interval`, it wakes the event loop only about every so many seconds."""
        return self._runtime.async_pieces(completion, prompt, options, interval)

    @documents(ChatKeywords)
    async def achat(self, messages: Messages, **options: Unpack[ChatKeywords]) -> Reply:
        """`chat`, for asyncio."""
        return gather(await collect(self.achat_stream(messages, **options)))

    @documents(ChatKeywords)
    def achat_stream(self, messages: Messages, *, interval: float = 0, **options: Unpack[ChatKeywords]) -> AsyncPieces:
        """`chat` with `stream`, for asyncio. `interval` is as in `astream`."""
        return self._runtime.async_pieces(answer, messages, options, interval)

    async def aembed(self, texts: Texts, *, pooling: str | None = None, **options: Unpack[EmbedKeywords]) -> Any:
        import asyncio

        inputs = await asyncio.to_thread(self._runtime.encoder.embedding, texts, pooling, options)
        return embeddings(await self._runtime.aencode(inputs), inputs, pooling, options)

    async def arerank(self, query: Item, documents: Sequence[Item], **options: Unpack[RerankKeywords]) -> Floats:
        import asyncio

        inputs = await asyncio.to_thread(self._runtime.encoder.ranking, query, documents, options)
        return scores(await self._runtime.aencode(inputs), inputs, options)

    async def ascore(self, tokens: Input, *, logprobs: int = 0) -> list[Logprob]:
        import asyncio

        text = await asyncio.to_thread(self._runtime.prompts.predicted, tokens)
        found = []
        async with aclosing(self._runtime.async_events(Score(text, most_rows=MAX_RUNS))) as stream:
            async for rows in stream:
                found += await asyncio.to_thread(scored, rows, text.tokens, logprobs)
        return found


def runtime_of(model: Model) -> Runtime:
    """How the rest of puna reaches what is no part of the public interface."""
    return model._runtime


def _file(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or os.path.isdir(name or "."):
        raise RequestError(f"{reprlib.repr(name)} cannot be the path of a file")
    check_path(name, "the path of a file")
    return Path(os.path.abspath(name))
