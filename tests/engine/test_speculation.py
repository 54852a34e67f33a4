"""How much is drafted, and what that may cost. Steps take the time that these tests say they do."""

import math

import numpy as np
import pytest
from support.edits import reconverted
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.sweeps import sweep
from support.tiny import long

from puna.engine.acceptance import AcceptanceOdds
from puna.engine.costs import CostCurve
from puna.engine.drafters import small_model

SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}  # so that the text does not repeat itself


def with_draft(draft, share):
    """The draft's steps take this share of the model's time. Also gives a list of their rows."""
    stepper = Stepper(long("llama").gguf, draft)
    drafter = stepper.scheduler._speculator._drafter
    drafter._cost._level = math.log(share)
    rows = []
    run = drafter._runner.run
    drafter._runner.run = lambda runs: (rows.append(sum(x.end - x.start + len(x.draft) for x in runs)), run(runs))[1]
    return stepper, rows


def slowdown(stepper, draft_rows, reply):
    """Of decoding, against a step for each token."""
    speculator = stepper.scheduler._speculator
    checking = sum(speculator.cost(len(run.outputs)) for (run,) in stepper.steps if run.outputs)
    return (checking + sum(map(speculator._drafter._cost, draft_rows))) / len(reply.tokens)


@pytest.mark.parametrize("share", sweep([0.3, 0.05, 2], every=3))
@pytest.mark.parametrize("length", [5, 700])
def test_a_draft_that_is_always_wrong_costs_under_three_percent(share, length, tmp_path):
    wrong = reconverted(
        long("llama"), tmp_path, lambda own: own | {"model.norm.weight": -30 * own["model.norm.weight"]}
    )
    stepper, rows = with_draft(wrong, share)
    reply = stepper.generate(ids(length), max_tokens=500, **SAMPLED)
    assert slowdown(stepper, rows, reply) < 1.03 and (rows or share > 1)


def test_a_draft_that_is_right_is_long_and_pays():
    stepper, rows = with_draft(long("llama").gguf, 0.1)
    reply = stepper.generate(ids(5), max_tokens=300, **SAMPLED)
    assert slowdown(stepper, rows, reply) < 0.4 and max(len(run.draft) for (run,) in stepper.steps) == 7


def test_a_draft_reads_only_the_end_of_a_long_text(monkeypatch):
    monkeypatch.setattr(small_model, "_MOST_READ", 128)
    stepper, rows = with_draft(long("llama").gguf, 0.001)
    drafter = stepper.scheduler._speculator._drafter
    call = stepper.submit(ids(600), max_tokens=200, **SAMPLED)
    starts = set()
    while not stepper.scheduler.idle:
        stepper.step()
        for job, context in drafter._contexts.items():
            assert context.tokens[1:] == job.tokens[context.skipped + 1 :][: len(context.tokens) - 1]
            assert context.tokens[0] == job.tokens[0] and context.sequence.length <= 128
            starts.add(context.skipped)
    assert len(starts) > 2 and max(rows) <= 64
    assert bits(call.reply) == bits(Stepper(long("llama").gguf).generate(ids(600), max_tokens=200, **SAMPLED))
    assert_no_leak(drafter._runner.kv_cache)


def test_more_rows_are_never_thought_to_take_less_time():
    random = np.random.default_rng(0)
    cost = CostCurve()
    for rows in random.integers(2, 40, 300).tolist():
        cost.observe(rows, random.lognormal())
        assert min(np.diff([cost(n) for n in range(1, 70)])) > -1e-12


@pytest.mark.parametrize("truth", [lambda c: c, lambda c: c**3, lambda c: 0.9, lambda c: 0.02])
def test_the_odds_learn_how_often_a_confidence_is_right(truth):
    random = np.random.default_rng(0)
    odds = AcceptanceOdds()
    errors = []
    for confidence in random.beta(2, 1, 600):
        errors.append(abs(odds.chance(confidence) - truth(confidence)))
        odds.learn(confidence, random.random() < truth(confidence))
    assert np.mean(errors[100:]) < 0.1
