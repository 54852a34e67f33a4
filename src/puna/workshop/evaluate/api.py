"""Multiple-choice scoring: a model's answer is the choice that it finds likeliest after the question."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from puna.api.loading import Name, Progress
from puna.api.model import Model
from puna.errors import RequestError
from puna.state.prefix_tree import shared_length
from puna.validation import check_callback, check_each, check_length, check_path
from puna.workshop.evaluate import questions as reading
from puna.workshop.evaluate.questions import Question
from puna.workshop.inference import finite, opened, spans
from puna.workshop.logprobs import Mean, log_softmax

_TOGETHER = 16  # choices that share the engine's steps


@dataclass(frozen=True)
class Answered:
    """The numbers of choices count from 0."""

    answer: int
    chosen: int
    chosen_normalized: int  # by log-probability for each character, which does not favour short choices
    logprobs: list[float]


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    error: float  # the standard error
    normalized: float
    normalized_error: float
    chance: float  # the accuracy of guessing
    questions: list[Answered] = field(repr=False)


def evaluate(
    model: Name | Model,
    questions: Name | Iterable[Mapping[str, Any]],
    *,
    answers: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Evaluation:
    """Score questions from a JSON Lines or CSV file, or given as {"question": ..., "choices": [...], "answer": ...}.

    `answers` says how they name a choice: "letter", "from-0", "from-1" or "text". It is needed only where more than
    one would do. `progress` is called with questions done and their total. `settings` are those of `load`.
    """
    check_each(str | None, answers=answers)
    check_callback(progress)
    if isinstance(questions, str | os.PathLike):
        check_path(questions, "questions")
        asked = reading.parse(reading.rows_of(Path(os.path.expanduser(questions))), answers)
    elif not isinstance(questions, Iterable):
        raise RequestError(f"questions must be a path or a list, not {type(questions).__name__}")
    else:
        asked = reading.parse(((f"question {number}", row) for number, row in enumerate(questions, 1)), answers)
    results = []
    with opened(model, settings) as loaded, ThreadPoolExecutor(_TOGETHER) as pool:
        for number, question in enumerate(asked, 1):  # first, so that no fault is found an hour in
            _tokens(loaded, question, number)
        for start in range(0, len(asked), _TOGETHER):
            batch = asked[start : start + _TOGETHER]
            pending = []
            for number, question in enumerate(batch, start + 1):
                shared, texts = _tokens(loaded, question, number)
                pending.append(pool.map(partial(_logprob, loaded, shared), texts))
            results += [_answered(question, list(scores)) for question, scores in zip(batch, pending)]
            if progress:
                progress(len(results), len(asked))
    return _summary(results)


def _tokens(model: Model, question: Question, number: int) -> tuple[int, list[list[int]]]:
    """How many of the question's tokens all choices share, and the tokens of the question with each choice."""
    wholes = [
        question.text + ("" if question.text[-1].isspace() or choice[0].isspace() else " ") + choice
        for choice in question.choices
    ]
    alone, *texts = (model.tokenizer.opening + ids for ids in model.tokenizer.tokenize_many([question.text, *wholes]))
    check_length(max(texts, key=len), model.context, f"question {number}, with its longest choice,")
    shared = min(shared_length(np.array(alone), np.array(ids[:-1])) for ids in texts)
    if not shared:
        raise RequestError(f"question {number} is too short to keep a token of its own; lengthen it")
    return shared, texts


def _logprob(model: Model, shared: int, tokens: list[int]) -> float:
    total = 0.0
    for span in spans(shared - 1, len(tokens) - 1):
        logits = model.predict(tokens[: span.stop], start=span.start, cache=True)
        total += sum(log_softmax(finite(row)).item(tokens[i + 1]) for i, row in zip(span, logits))
    return total


def _answered(question: Question, logprobs: list[float]) -> Answered:
    each = np.divide(logprobs, [len(choice) for choice in question.choices])
    return Answered(question.answer, int(np.argmax(logprobs)), int(each.argmax()), logprobs)


def _summary(results: list[Answered]) -> Evaluation:
    plain = Mean()
    normalized = Mean()
    plain.add(np.array([result.chosen == result.answer for result in results]))
    normalized.add(np.array([result.chosen_normalized == result.answer for result in results]))
    chance = sum(1 / len(result.logprobs) for result in results) / len(results)
    return Evaluation(plain.value, plain.error, normalized.value, normalized.error, chance, results)
