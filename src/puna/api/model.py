"""A loaded model."""

import copy
import os
import reprlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from puna import forks
from puna.api.adapters import Adapter, AdapterSet, Choice
from puna.api.encoding import Encoder, InputOptions, Inputs, Item
from puna.api.prompts import Input, Messages, Prompts
from puna.api.replies import Reply, async_events, events, gather, scored
from puna.api.requests import Writing, answer, checked_salt, completion, rendered
from puna.api.truncation import reported, without_end
from puna.engine.engine import Engine, EngineClient, refuse_closed
from puna.engine.memory_plan import Plan
from puna.engine.messages import Activity, Read, Request, ResizeCache, Restore, Rows, Save, Score, TokenizedPrompt
from puna.engine.options import checked, parse_options
from puna.errors import RequestError
from puna.graph.step import MAX_RUNS
from puna.graph.value import Value
from puna.models.sentence_settings import SentenceSettings
from puna.models.unfused_graph import UnfusedGraph
from puna.nn import Task
from puna.results import Logprob, Piece, Usage
from puna.state import saved
from puna.text.grammar.callers import in_own_thread
from puna.tools.arguments import check_path

Pieces = Generator[Piece, None, None]
AsyncPieces = AsyncGenerator[Piece, None]
Floats = NDArray[np.float32]
Pooling = Literal["mean", "cls", "last"]

_groups = count()


class Model:
    """Threads and asyncio tasks may share it; their calls run together, and none changes another's result.

    Methods that begin with `a` are the asyncio forms. `options` are those of docs/python.md and docs/structured.md.
    """

    def __init__(
        self,
        engine: EngineClient,
        prompts: Prompts,
        plan: Plan,
        defaults: Mapping[str, Any],
        adapter_set: AdapterSet,
        paths: Sequence[Path],
        sentences: SentenceSettings,
    ) -> None:
        self._adapter_set = adapter_set
        self._adapter_scales = adapter_set.adapter_scales()
        self._original: Model | None = None  # of a view, which keeps it open
        self._group: int | None = None
        self.paths = paths
        self.architecture = prompts.architecture
        self._parts = forks.Unforked((engine, prompts))
        self._defaults = defaults
        self.plan = plan
        self.context = min(plan.context, sentences.max_seq_length or plan.context)
        self.tokenizer = prompts.tokenizer
        self.prompts = dict(sentences.prompts)  # that an embedding model declares, by name
        self.embeds = prompts.task is Task.EMBED
        self.sees = prompts.images.vision is not None
        self._encoder = Encoder(prompts, sentences, self.context)
        self._close = forks.finalize(self, _close, engine, prompts)

    @property
    def _engine(self) -> EngineClient:
        return self._parts.value[0]

    @property
    def _prompts(self) -> Prompts:
        return self._parts.value[1]

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that apply where a call states none."""
        return msgspec.structs.asdict(parse_options({}, self._defaults, self.tokenizer.size))

    @property
    def adapters(self) -> list[Adapter]:
        """Those that it was loaded with, each with the scale that its calls use."""
        return [
            replace(adapter, scale=scale)
            for adapter, scale in zip(self._adapter_set.adapters, self._adapter_scales.scales)
        ]

    def with_adapters(self, choice: Choice) -> Self:
        """A view of this model whose calls use only these adapters: names or numbers, or a dict of those to scales.

        It costs nothing to make, and its calls run together with those of every other view.
        """
        view = copy.copy(self)
        view._adapter_scales = self._adapter_set.adapter_scales(choice)
        view._original = self._original or self
        return view

    def as_one_request(self) -> Self:
        """For puna's server: a view whose calls together get one request's share of the engine."""
        view = copy.copy(self)
        view._group = next(_groups)
        view._original = self._original or self
        return view

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the memory. Calls that are still running end with an error."""
        self._close()

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        return self.tokenizer.tokenize(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        return self.tokenizer.detokenize(ids, special=special)

    def truncate(self, ids: list[int], length: int) -> list[int]:
        """The tokens of a text to embed, cut to a length. They keep their closing tokens."""
        return without_end(ids, length, self._encoder.closing)

    def generate(self, prompt: Input, **options: Any) -> Reply:
        """Continue a text, or some token ids, with no template."""
        return gather(self.stream(prompt, **options))

    def stream(self, prompt: Input, **options: Any) -> Pieces:
        """`generate`, piece by piece. Leaving the loop stops the work."""
        return self._pieces(completion(self._prompts, prompt, options, self._defaults))

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Any) -> Reply: ...

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Pieces: ...

    def chat(self, messages: Messages, *, stream: bool = False, **options: Any) -> Reply | Pieces:
        """Answer a conversation, or one user message, through the model's chat template."""
        pieces = self._pieces(answer(self._prompts, messages, options, self._defaults))
        return pieces if stream else gather(pieces)

    def apply_template(self, messages: Messages, **options: Any) -> str:
        """The text of the prompt that `chat` would give the model."""
        return rendered(self._prompts, messages, options).text

    def chat_tokens(self, messages: Messages, **options: Any) -> list[int]:
        """The tokens of that prompt, whether or not they fit the context."""
        return rendered(self._prompts, messages, options).tokens

    @overload
    def embed(
        self,
        texts: Item | Sequence[Input | Item],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        counts: bool = False,
    ) -> Floats: ...

    @overload
    def embed(
        self,
        texts: Item | Sequence[Input | Item],
        *,
        pooling: Literal["none"],
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        counts: bool = False,
    ) -> list[Floats]: ...

    def embed(
        self,
        texts: Item | Sequence[Input | Item],
        *,
        pooling: str | None = None,
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        counts: bool = False,
    ) -> Any:
        """A row for each text, of length 1 if `normalize`. The pooling "none" gives each text a row for each token.

        A text may be a mapping with any of "text", "image" and "instruction", as in `rerank`.
        `dimensions` keeps only so many first numbers, which suits models that were trained for it.
        `truncate` cuts the end off a text that is longer than `context`, instead of refusing it.
        `max_length` takes the place of `context` for this call.
        `prompt` goes before each text. `prompt_name` picks one of `prompts` instead, such as "query".
        With `truncate` or `counts`, the result has `truncated`, the tokens dropped by each text's index, and `tokens`.
        """
        options = InputOptions(truncate, max_length, prompt, prompt_name)
        inputs = self._encoder.embedding(texts, pooling, dimensions, options)
        return reported(
            _embeddings(map(inputs.pooled, self._events(inputs.request)), pooling, normalize, dimensions),
            inputs.truncation,
            counts,
        )

    def rerank(
        self,
        query: Item,
        documents: Sequence[Item],
        *,
        truncate: bool = False,
        max_length: int | None = None,
        max_document_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        counts: bool = False,
    ) -> Floats:
        """A score for each document, higher for a better answer. A classifier gives a row of scores for each.

        `max_document_length` cuts each document to so many tokens. The rest is as in `embed`, for each pair.
        """
        options = InputOptions(truncate, max_length, prompt, prompt_name, max_document_length)
        inputs = self._encoder.ranking(query, documents, options)
        return reported(
            _scores(self._events(inputs.request)), inputs.truncation, counts or max_document_length is not None
        )

    def embed_tokens(self, text: Item) -> list[int]:
        """The tokens that `embed` reads for one text, whether or not they fit the context."""
        return self._encoder.text(text, self._encoder.prompt(InputOptions())).tokens

    def rerank_tokens(self, query: Item, document: Item) -> list[int]:
        """The tokens that `rerank` reads for one document."""
        _, (pair, _) = self._encoder.pairs(query, [document], self._encoder.prompt(InputOptions()))
        return pair.tokens

    def logits(self, tokens: Input, *, source: Input | None = None, images: Any = None) -> Floats:
        """The logits after each token. An encoder-decoder model reads `source` with its encoder."""
        return self._logits(Score(self._prompts.scored(tokens, source, images)))

    def predict(self, tokens: Input, *, start: int = 0, cache: bool = False, cache_salt: str | None = None) -> Floats:
        """`logits(tokens)[start:]`, with no others computed. With `cache`, a known beginning is not read again."""
        text = self._prompts.predicted(tokens)
        start = checked(start, int, "start")
        if not 0 <= start < len(text.tokens):
            raise RequestError(f"start must be from 0 to {len(text.tokens) - 1}, the last token's index, not {start}")
        return self._logits(Score(text, start, checked(cache, bool, "cache"), cache_salt=checked_salt(cache_salt)))

    def score(self, tokens: Input, *, logprobs: int = 0) -> list[Logprob]:
        """The log-probability of each token after the first, with `logprobs` alternatives."""
        text = self._prompts.predicted(tokens)
        return [each for rows in self._events(Score(text)) for each in scored(rows, text.tokens, logprobs)]

    def hidden_states(
        self, tokens: Input, layers: int | Sequence[int] | None = None, *, source: Input | None = None
    ) -> Floats:
        """[layer, token, column] for all layers or a list of them, and [token, column] for one.

        As in transformers, 0 is what the first layer is given, n what the nth gives, and the last is after the final
        norm. An encoder-decoder model gives its decoder's if there is a `source`, and otherwise its encoder's.
        """
        stack = self.unfused.stacks[0 if source is None else -1]
        states = [*stack.between[:-1], stack.final]
        (wanted,) = checked([layers], list[int | list[int] | None], "layers")
        numbers = range(len(states)) if wanted is None else [wanted] if isinstance(wanted, int) else wanted
        if not numbers or not all(-len(states) <= number < len(states) for number in numbers):
            raise RequestError(f"layers must be some of 0 to {len(states) - 1}, or count back from -1")
        distinct = sorted({number % len(states) for number in numbers})
        places = [distinct.index(number % len(states)) for number in numbers]
        parts = self.read([states[number] for number in distinct], tokens, source=source)
        found = np.concatenate([np.stack([part[place] for place in places]) for part in parts], 1)
        return found[0] if isinstance(wanted, int) else found

    @property
    def unfused(self) -> UnfusedGraph:
        """For puna's own tools: the traced values that `read` takes."""
        return self._prompts.unfused or refuse_closed()

    def read(
        self, values: Sequence[Value], tokens: Input, *, source: Input | None = None
    ) -> Generator[list[Floats], None, None]:
        """For puna's own tools: the rows of each value, for one stretch of the tokens after another."""
        encodes = source is None and self._prompts.has_encoder
        text = TokenizedPrompt([], self._prompts.ids(tokens)) if encodes else self._prompts.scored(tokens, source)
        for rows in self._events(Read(text, tuple(self.unfused.numbers[value] for value in values))):
            yield np.hsplit(rows.values, np.cumsum([value.width for value in values[:-1]], dtype=int))

    def save_state(
        self, path: str | os.PathLike[str], conversation: Input | Messages, *, cache_salt: str | None = None
    ) -> Usage:
        """Write the state after a text, some token ids or a list of messages, reading what is not cached."""
        is_chat = isinstance(conversation, Sequence) and any(isinstance(turn, Mapping) for turn in conversation[:1])
        make: Callable[[Any], TokenizedPrompt] = self._prompts.history if is_chat else self._prompts.completion
        request = Save(make(conversation), cache_salt=checked_salt(cache_salt))
        file = _file(path)
        origin = self._origin()
        (state,) = self._events(request)
        saved.write(file, state.arrays, origin)
        return state.usage

    def load_state(self, path: str | os.PathLike[str], *, cache_salt: str | None = None) -> Usage:
        """Restore a saved state into the cache, so that a prompt which begins the same way is not read again."""
        file = _file(path)
        salt = checked_salt(cache_salt)
        (usage,) = self._events(Restore(str(file), saved.read(file, self._origin()), cache_salt=salt))
        return usage

    async def agenerate(self, prompt: Input, **options: Any) -> Reply:
        return gather(await _collect(self.astream(prompt, **options)))

    def astream(self, prompt: Input, *, interval: float = 0, **options: Any) -> AsyncPieces:
        return self._async_pieces(completion, prompt, options, interval)

    async def achat(self, messages: Messages, **options: Any) -> Reply:
        return gather(await _collect(self.achat_stream(messages, **options)))

    def achat_stream(self, messages: Messages, *, interval: float = 0, **options: Any) -> AsyncPieces:
        return self._async_pieces(answer, messages, options, interval)

    async def aembed(
        self,
        texts: Item | Sequence[Input | Item],
        *,
        pooling: str | None = None,
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        counts: bool = False,
    ) -> Any:
        options = InputOptions(truncate, max_length, prompt, prompt_name)
        rows, inputs = await self._aencode(lambda: self._encoder.embedding(texts, pooling, dimensions, options))
        return reported(_embeddings(rows, pooling, normalize, dimensions), inputs.truncation, counts)

    async def arerank(
        self,
        query: Item,
        documents: Sequence[Item],
        *,
        truncate: bool = False,
        max_length: int | None = None,
        max_document_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        counts: bool = False,
    ) -> Floats:
        options = InputOptions(truncate, max_length, prompt, prompt_name, max_document_length)
        rows, inputs = await self._aencode(lambda: self._encoder.ranking(query, documents, options))
        return reported(_scores(rows), inputs.truncation, counts or max_document_length is not None)

    async def _aencode(self, make: Callable[[], Inputs]) -> tuple[list[Rows], Inputs]:
        import asyncio

        inputs = await asyncio.to_thread(make)
        async with aclosing(self._async_events(inputs.request)) as stream:
            return [inputs.pooled(rows) async for rows in stream], inputs

    async def ascore(self, tokens: Input, *, logprobs: int = 0) -> list[Logprob]:
        import asyncio

        text = await asyncio.to_thread(self._prompts.predicted, tokens)
        scores = []
        async with aclosing(self._async_events(Score(text, most_rows=MAX_RUNS))) as stream:
            async for rows in stream:
                scores += await asyncio.to_thread(scored, rows, text.tokens, logprobs)
        return scores

    def activity(self) -> Activity | None:
        """For puna's server: what the engine is doing, unless it is on a cluster."""
        return self._engine.activity() if isinstance(self._engine, Engine) else None

    async def aresize_cache(self, share: float) -> None:
        """For puna's server: hold the KV cache to a share of the plan's budget. Calls wait while that is too little."""
        await _collect(self._async_events(ResizeCache(share)))

    def _logits(self, request: Score) -> Floats:
        shape = len(request.text.tokens) - request.start, self.tokenizer.size
        logits = np.empty(shape, np.float32)
        for rows in self._events(request):
            if rows.values.shape == shape:  # one step made them all, so they need no copying
                logits = rows.values
            else:
                logits[rows.index - request.start :][: len(rows.values)] = rows.values
        return logits

    def _origin(self) -> saved.Origin:
        if self._prompts.diffusion:
            raise RequestError("save_state and load_state need a cache, and a diffusion model keeps none")
        return saved.Origin(self._engine.fingerprint(), self._adapter_scales.digest, self._prompts.kv_type)

    def _of_this_view(self, request: Request) -> Request:
        return replace(request, adapter_scales=self._adapter_scales, group=self._group)

    def _events(self, request: Request) -> Generator[Any, None, None]:
        return events(self._engine, self._of_this_view(request), self)

    def _async_events(self, request: Request, interval: float = 0) -> AsyncGenerator[Any, None]:
        return async_events(self._engine, self._of_this_view(request), self, interval)

    def _pieces(self, writing: Writing) -> Pieces:
        with closing(self._events(writing.request)) as pieces:
            yield from map(writing.read, pieces)

    async def _async_pieces(
        self, make: Callable[..., Writing], prompt: object, options: dict[str, Any], interval: float
    ) -> AsyncPieces:
        import asyncio

        # Templates and long texts would block the loop.
        is_guided = any(options.get(name) is not None for name in ("schema", "regex", "grammar", "tools"))
        in_thread = in_own_thread if is_guided else asyncio.to_thread
        writing = await in_thread(partial(make, self._prompts, prompt, options, self._defaults))
        async with aclosing(self._async_events(writing.request, checked(interval, float, "interval"))) as pieces:
            async for piece in pieces:
                yield writing.read(piece)


def _close(engine: EngineClient, prompts: Prompts) -> None:
    engine.close()
    prompts.close()


def _file(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or os.path.isdir(name or "."):
        raise RequestError(f"{reprlib.repr(name)} cannot be the path of a file")
    check_path(name, "the path of a file")
    return Path(os.path.abspath(name))


async def _collect(stream: AsyncGenerator[Any, None]) -> list[Any]:
    async with aclosing(stream):
        return [event async for event in stream]


def _in_order(results: Iterable[Rows]) -> list[Floats]:
    return [rows.values for rows in sorted(results, key=lambda rows: rows.index)]


def _embeddings(results: Iterable[Rows], pooling: str | None, normalize: bool, dimensions: int | None) -> Any:
    def unit(x: Floats) -> Floats:
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12) if normalize else x

    rows = [x[..., :dimensions] for x in _in_order(results)]
    return (
        [unit(x) for x in rows] if pooling == "none" else unit(np.stack(rows) if rows else np.zeros((0, 0), np.float32))
    )


def _scores(results: Iterable[Rows]) -> Floats:
    scores = np.array(_in_order(results), np.float32)
    return scores[:, 0] if scores.shape[1:] == (1,) else scores
