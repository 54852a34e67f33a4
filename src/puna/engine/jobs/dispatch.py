"""From a request to its jobs."""

import secrets
from itertools import repeat

from puna.engine.jobs.base import Job, RequestHandle
from puna.engine.jobs.diffusion import Denoising
from puna.engine.jobs.generation import Generation
from puna.engine.jobs.saved_states import Restoring, Saving
from puna.engine.jobs.scoring import Encoding, Scoring
from puna.engine.messages import Encode, Generate, Read, Restore, Save, Score, TokenizedPrompt
from puna.engine.runner import Runner
from puna.errors import RequestError, UnsupportedError
from puna.models.trace import DECODER
from puna.text import Tokenizer
from puna.text.guide import Guide


def make_jobs(
    request: Generate | Score | Read | Encode | Save | Restore,
    handle: RequestHandle,
    runner: Runner,
    tokenizer: Tokenizer,
    guides: list[Guide],
) -> list[Job]:
    """`guides` has one for each choice, if the request is constrained."""
    match request:
        case Generate():
            return _generations(request, handle, runner, tokenizer, guides)
        case Score(text) if runner.model.diffusion:
            return [Encoding(handle, TokenizedPrompt([], text.tokens))]
        case Score():
            return [Scoring(handle, request)]
        case Read(text) if text.tokens and DECODER not in runner.programs:
            raise UnsupportedError("hidden states cannot be read from a model in stages; load it without them")
        case Read(text, numbers):
            assert runner.model.unfused
            values = runner.model.unfused.numbered(numbers)
            return [Scoring(handle, Score(text), values) if text.tokens else Encoding(handle, text, values=values)]
        case Encode(texts, pooling, segments, placeholders):
            inputs = zip(texts, segments or repeat(None), placeholders or repeat(()))
            return [
                Encoding(handle, TokenizedPrompt([], ids, placeholders=own), index, pooling, kinds)
                for index, (ids, kinds, own) in enumerate(inputs)
            ]
        case Save(text):
            return [Saving(handle, text)]
        case Restore():
            return [Restoring(handle, request)]


def _generations(
    request: Generate, handle: RequestHandle, runner: Runner, tokenizer: Tokenizer, guides: list[Guide]
) -> list[Job]:
    options = request.options
    seed = secrets.randbits(64) if options.seed is None else options.seed
    choices = range(options.n) if request.written is None else request.written
    context = runner.context
    if diffusion := runner.model.diffusion:
        if guides:
            raise RequestError("a diffusion model cannot be held to a grammar; leave out what asks for one")
        return [Denoising(handle, request, seed, i, tokenizer, context, diffusion) for i in choices]
    return [Generation(handle, request, seed, i, tokenizer, context, guides[i] if guides else None) for i in choices]
