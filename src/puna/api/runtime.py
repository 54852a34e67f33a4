"""What lies behind a `Model`: its engine, and the means to send it requests.

`Model` is the users' interface. puna's server and workshop get this object from `runtime_of` when they need more.
"""

import copy
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np

from puna import forks
from puna.api.adapters import AdapterSet, Choice
from puna.api.encoding import Encoder, Floats, Inputs
from puna.api.prompts import Input, Prompts
from puna.api.replies import async_events, collect, events
from puna.api.requests import GenerationCall
from puna.engine.engine import Engine, EngineClient, refuse_closed
from puna.engine.memory_plan import Plan
from puna.engine.messages import Activity, Read, Request, ResizeCache, Rows, Score, TokenizedPrompt
from puna.errors import RequestError
from puna.graph.value import Value
from puna.models.sentence_settings import SentenceSettings
from puna.models.unfused_graph import UnfusedGraph
from puna.results import Piece
from puna.state import saved
from puna.text.grammar.callers import in_own_thread
from puna.validation import checked

_groups = count()


class Runtime:
    """Dropping it closes the engine, unless a view of it or an unfinished stream still refers to it."""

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
        self.plan = plan
        self.defaults = defaults  # The options that the model's files state.
        self.adapter_set = adapter_set
        self.adapter_scales = adapter_set.adapter_scales()
        self.paths = paths
        self.sentences = sentences
        self.architecture = prompts.architecture
        self.context = min(plan.context, sentences.max_seq_length or plan.context)
        self.encoder = Encoder(prompts, sentences, self.context)
        self.close = forks.finalize(self, _close, engine, prompts)
        self._parts = forks.Unforked((engine, prompts))
        self._group: int | None = None
        self._original: Runtime | None = None  # A view keeps the original open.

    @property
    def engine(self) -> EngineClient:
        return self._parts.value[0]

    @property
    def prompts(self) -> Prompts:
        return self._parts.value[1]

    def with_adapters(self, choice: Choice) -> Self:
        view = self._view()
        view.adapter_scales = self.adapter_set.adapter_scales(choice)
        return view

    def as_one_request(self) -> Self:
        """A view whose calls together get one request's share of the engine."""
        view = self._view()
        view._group = next(_groups)
        return view

    def _view(self) -> Self:
        view = copy.copy(self)
        view._original = self._original or self
        return view

    def events(self, request: Request) -> Generator[Any, None, None]:
        return events(self.engine, self._of_this_view(request), self)

    def async_events(self, request: Request, interval: float = 0) -> AsyncGenerator[Any, None]:
        return async_events(self.engine, self._of_this_view(request), self, interval)

    def _of_this_view(self, request: Request) -> Request:
        return replace(request, adapter_scales=self.adapter_scales, group=self._group)

    def pieces(self, call: GenerationCall) -> Generator[Piece, None, None]:
        with closing(self.events(call.request)) as pieces:
            yield from map(call.read, pieces)

    async def async_pieces(
        self, make: Callable[..., GenerationCall], prompt: object, options: Mapping[str, Any], interval: float
    ) -> AsyncGenerator[Piece, None]:
        import asyncio

        # Rendering a template or tokenizing a long text would block the event loop.
        is_guided = any(options.get(name) is not None for name in ("schema", "regex", "grammar", "tools"))
        in_thread = in_own_thread if is_guided else asyncio.to_thread
        call = await in_thread(partial(make, self.prompts, prompt, options, self.defaults))
        async with aclosing(self.async_events(call.request, checked(interval, float, "interval"))) as pieces:
            async for piece in pieces:
                yield call.read(piece)

    def encode(self, inputs: Inputs) -> list[Rows]:
        return [inputs.pooled(rows) for rows in self.events(inputs.request)]

    async def aencode(self, inputs: Inputs) -> list[Rows]:
        async with aclosing(self.async_events(inputs.request)) as stream:
            return [inputs.pooled(rows) async for rows in stream]

    def logits(self, request: Score) -> Floats:
        shape = len(request.text.tokens) - request.start, self.prompts.tokenizer.size
        logits = np.empty(shape, np.float32)
        for rows in self.events(request):
            if rows.values.shape == shape:  # One step made them all, so they need no copying.
                logits = rows.values
            else:
                logits[rows.index - request.start :][: len(rows.values)] = rows.values
        return logits

    @property
    def unfused(self) -> UnfusedGraph:
        """The model's graph before fusion, whose values `activations` takes."""
        return self.prompts.unfused or refuse_closed()

    def activations(
        self, values: Sequence[Value], tokens: Input, *, source: Input | None = None
    ) -> Generator[list[Floats], None, None]:
        """Run the model on a text, and yield the rows of each value for one chunk of tokens after another."""
        encodes = source is None and self.prompts.has_encoder
        text = TokenizedPrompt([], self.prompts.ids(tokens)) if encodes else self.prompts.scored(tokens, source)
        for rows in self.events(Read(text, tuple(self.unfused.numbers[value] for value in values))):
            yield np.hsplit(rows.values, np.cumsum([value.width for value in values[:-1]], dtype=int))

    def hidden_states(self, tokens: Input, layers: object, source: Input | None) -> Floats:
        stack = self.unfused.stacks[0 if source is None else -1]
        states = [*stack.between[:-1], stack.final]
        (wanted,) = checked([layers], list[int | list[int] | None], "layers")
        numbers = range(len(states)) if wanted is None else [wanted] if isinstance(wanted, int) else wanted
        if not numbers or not all(-len(states) <= number < len(states) for number in numbers):
            raise RequestError(f"layers must be some of 0 to {len(states) - 1}, or count back from -1")
        distinct = sorted({number % len(states) for number in numbers})
        places = [distinct.index(number % len(states)) for number in numbers]
        chunks = self.activations([states[number] for number in distinct], tokens, source=source)
        found = np.concatenate([np.stack([chunk[place] for place in places]) for chunk in chunks], 1)
        return found[0] if isinstance(wanted, int) else found

    def state_origin(self) -> saved.Origin:
        """What a saved state must have been made with, for this model to load it."""
        if self.prompts.diffusion:
            raise RequestError("save_state and load_state need a cache, and a diffusion model keeps none")
        fingerprint = self.engine.fingerprint
        with_draft = partial(fingerprint, True)
        return saved.Origin(fingerprint(False), self.adapter_scales.digest, self.prompts.kv_type, with_draft)

    def activity(self) -> Activity | None:
        """What the engine is doing, unless it is on a cluster."""
        return self.engine.activity() if isinstance(self.engine, Engine) else None

    async def aresize_cache(self, share: float) -> None:
        """Limit the KV cache to a share of the plan's budget. Calls wait while that is too little for them."""
        await collect(self.async_events(ResizeCache(share)))


def _close(engine: EngineClient, prompts: Prompts) -> None:
    engine.close()
    prompts.close()
