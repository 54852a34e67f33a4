"""How well a model predicts a text, and how closely it follows another model."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.api.loading import Name, Progress
from puna.api.model import Model
from puna.api.prompts import Input
from puna.errors import RequestError
from puna.options.loading import Settings
from puna.system import usable_cores
from puna.validation import Positive, check_callback, check_each, check_ids, check_optional_paths, checked
from puna.workshop import text_chunks
from puna.workshop.inference import finite, opened, spans
from puna.workshop.logprobs import Floats, Mean, log_softmax, score
from puna.workshop.perplexity import saved_logits
from puna.workshop.perplexity.saved_logits import SavedLogits
from puna.workshop.text_chunks import Chunks

_CONTEXT = 512  # as in llama.cpp


@dataclass(frozen=True)
class Comparison:
    """A model against its base. KL is the Kullback-Leibler divergence KL(base || model) of each token, in nats."""

    perplexity: float  # of the base
    kl: float
    kl_error: float
    kl_median: float
    kl_99: float  # the 99th percentile
    kl_max: float
    same_top: float  # the share of places where both find the same token likeliest
    difference: float  # the largest in any log-probability


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    error: float  # the standard error
    tokens: int  # that were scored
    chunks: int
    base: Comparison | None


def perplexity(
    model: Name | Model,
    text: Input | None = None,
    *,
    base: Name | Model | None = None,
    context: int | None = None,
    stride: int | None = None,
    chunks: int | None = None,
    save: Name | None = None,
    save_format: str = "puna",
    progress: Progress | None = None,
    **settings: Any,
) -> Perplexity:
    """Score a text, or token ids, in at most `chunks` chunks of `context` tokens, by default 512.

    As in llama.cpp, only the second half of each is scored. With `stride`, a chunk starts every so many tokens and its
    last so many are scored. `base` is a model to compare with, or a file of logits, which brings its own text. `save`
    writes such a file, in the format "puna" or "llama.cpp". `progress` is called with chunks done and their total.
    `settings` are those of `load`; a base model gets only `threads` and `device`.
    """
    check_optional_paths(save=save, base=None if isinstance(base, Model) else base)
    check_each(str, save_format=save_format)
    check_callback(progress)
    context, stride, limit = checked([context, stride, chunks], list[Positive | None], "context, stride or chunks")
    if save_format not in saved_logits.FORMATS:
        raise RequestError(f"the format {save_format!r} is unknown; use {' or '.join(saved_logits.FORMATS)}")
    saved = _saved(base)
    if save is not None:
        saved_logits.check_target(Path(save), saved)
    if text is None and not saved:
        raise RequestError("there is no text; give one, or saved logits as the base")
    context = context or (saved.chunks.context if saved else _CONTEXT)
    if context < 3:
        raise RequestError("a context of less than 3 tokens leaves none to score")

    threads = checked({"threads": settings.get("threads")}, Settings, "setting").threads
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(threads or usable_cores()))
        ours = stack.enter_context(opened(model, settings, context))
        cut = _chunks(ours, text, saved, context, stride, limit)
        theirs: Model | SavedLogits | None = saved
        if base is not None and not saved:
            shared = {key: value for key, value in settings.items() if key in ("threads", "device")}
            theirs = stack.enter_context(opened(base, {} if isinstance(base, Model) else shared, context))
            if theirs.tokenizer.vocabulary.tokens != ours.tokenizer.vocabulary.tokens:
                raise RequestError("the base model has another vocabulary; use one of the same family")
        keep = None
        if save is not None:
            format = saved_logits.FORMATS[save_format]
            keep = stack.enter_context(saved_logits.saving(Path(save), format, cut, ours.tokenizer, pool))
        return _summary(_scores(ours, theirs, cut, keep, pool, progress), len(cut.tokens), theirs is not None)


def _saved(base: Name | Model | None) -> SavedLogits | None:
    if not isinstance(base, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(base))
    format = saved_logits.format_of(path)
    return SavedLogits(path, format) if format else None


def _chunks(
    model: Model, text: Input | None, saved: SavedLogits | None, context: int, stride: int | None, limit: int | None
) -> Chunks:
    if not saved:
        return text_chunks.cut(_ids(model, text, limit * context if limit else math.inf), context, stride, limit)
    saved.check_vocabulary(model.tokenizer)
    known = Chunks(saved.chunks.tokens[:limit], saved.chunks.first)
    if context != known.context or stride not in (None, known.scored):
        raise RequestError(f"{saved.path} was saved with another context or stride; leave those out")
    if text is not None:
        stride = None if stride is None and known.first == context // 2 else known.scored
        given = _chunks(model, text, None, context, stride, len(known.tokens))
        if not np.array_equal(given.tokens, known.tokens):
            raise RequestError(f"{saved.path} was saved from another text; leave out the text to use that one")
    return known


def _ids(model: Model, text: Input | None, enough: float) -> NDArray[np.int32]:
    if isinstance(text, str):
        return text_chunks.tokenized(model.tokenizer, text, enough)
    ids = checked(text, list[int], "text or token ids")
    check_ids(ids, model.tokenizer.size, "the text")
    return np.array(ids, np.int32)


def _scores(
    model: Model,
    base: Model | SavedLogits | None,
    chunks: Chunks,
    keep: Callable[[Floats], None] | None,
    pool: Executor,
    progress: Progress | None,
) -> Iterator[NDArray[Any]]:
    opening = model.tokenizer.opening
    parts = spans(chunks.first, chunks.context - 1)
    done = 0
    floor = base.floor if isinstance(base, SavedLogits) else -math.inf

    def logits(model: Model, tokens: list[int], span: range) -> Floats:
        return model.predict(tokens[: span.stop], start=span.start, cache=len(parts) > 1)

    def base_rows(tokens: list[int], span: range) -> Callable[[slice], Floats] | None:
        if not isinstance(base, Model):
            return base.rows(done, len(span)) if base else None
        values = logits(base, tokens, span)
        return lambda rows: log_softmax(values[rows])

    for number, row in enumerate(chunks.tokens, 1):
        tokens = opening + row[len(opening) :].tolist()
        for span in parts:
            ours = logits(model, tokens, span)
            yield finite(score(ours, row[span.start + 1 : span.stop + 1], pool, base_rows(tokens, span), floor))
            if keep:
                keep(ours)
            done += len(span)
            del ours  # or it would be held beside the next
        if progress:
            progress(number, len(chunks.tokens))


def _summary(scores: Iterator[NDArray[Any]], chunks: int, compared: bool) -> Perplexity:
    means: dict[str, Mean] = defaultdict(Mean)
    divergences = []
    difference = 0.0
    for some in scores:
        for name in ("logprob", "base_logprob", "kl", "same_top"):
            means[name].add(some[name])
        if compared:
            divergences.append(some["kl"].copy())
            difference = max(difference, float(some["difference"].max()))
    base = None
    if compared:
        middle, high, most = np.percentile(np.concatenate(divergences), [50, 99, 100]).tolist()
        kl = means["kl"]
        same = means["same_top"].value
        base = Comparison(_perplexity(means["base_logprob"]), kl.value, kl.error, middle, high, most, same, difference)
    own = means["logprob"]
    return Perplexity(_perplexity(own), _perplexity(own) * own.error, own.count, chunks, base)


def _perplexity(logprobs: Mean) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(-logprobs.value))
