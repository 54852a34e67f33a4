import math
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from support.gpus import web
from support.sweeps import sweep

from puna.backends import Memory
from puna.backends.cases.harness import CaseBuilder
from puna.backends.cpu import CpuBackend
from puna.backends.cpu.target import supported
from puna.backends.gpu import GpuBackend
from puna.backends.reference import ReferenceBackend
from puna.graph.build import build
from puna.graph.layout import Layout
from puna.graph.ops import Sample, SelectOutputs
from puna.graph.step import NONE, SAMPLING, Step
from puna.graph.value import RowKind, Value, derive

ROWS = 500
VOCABULARY = 1003
NEUTRAL = dict.fromkeys(SAMPLING.names, 0) | {
    "sample": 1,
    "temperature": 1,
    "top_p": 1,
    "typical_p": 1,
    "repeat_penalty": 1,
    "repeat_last_n": 20,
    "reply_start": 30,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_last_n": 50,
}
LOGITS = np.random.default_rng(0).standard_normal((6, VOCABULARY), np.float32) * np.float32(
    [[3], [1], [8], [3], [3], [3]]
)
LOGITS[3] = np.round(LOGITS[3])  # many ties
LOGITS[4, -1] = np.nan
LOGITS[5, 17] = np.inf
HISTORY = np.argsort(-LOGITS[0])[np.random.default_rng(1).integers(0, 4, 64)]  # likely tokens, with repetitions
BACKENDS = {"reference": ReferenceBackend} | {t.name: lambda t=t: CpuBackend(t, threads=2) for t in supported()}
BACKENDS["webgpu"] = lambda: GpuBackend(web())
BEST = supported()[0].name


@cache
def compiled(backend):
    logits = Value(SelectOutputs(), (CaseBuilder().rows(LOGITS),), VOCABULARY, RowKind.OUTPUTS)
    step = Step(Layout(), ROWS, len(HISTORY), VOCABULARY)
    memory = Memory([], np.zeros((1, 0), np.float32))
    return step, BACKENDS[backend]().compile(build(logits, [derive(Sample(), logits, width=0)]), step, memory)


def sample(backend, logits=0, rows=ROWS, bias=None, allowed=None, seen=None, **settings):
    """Draws from one row of logits with many different random keys."""
    step, program = compiled(backend)
    bias = bias or {}
    masked = allowed is not None
    step.token_count[0] = rows
    step.output_count[0] = rows
    step.run_count[0] = 1
    step.tokens["id"] = logits
    step.outputs["token"] = np.arange(ROWS)
    step.outputs["seen"] = 40 + np.arange(ROWS) % 24 if seen is None else seen
    step.outputs["random"] = np.arange(ROWS, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    step.sampling[0] = tuple((NEUTRAL | settings | {"biases": len(bias), "masked": masked}).values())
    step.history[0, : len(HISTORY)] = HISTORY
    step.breakers[0, HISTORY[0]] = 1
    step.bias_ids[0, : len(bias)] = list(bias)
    step.bias_values[0, : len(bias)] = list(bias.values())
    if masked:
        step.masks[:] = np.packbits(np.isin(np.arange(32 * step.masks.shape[1]), allowed), bitorder="little").view("u4")
    program.run()
    return step.picks[:rows].copy()


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_k": 1},
    {"presence_penalty": 2, "frequency_penalty": 0.5, "windowed_penalties": 1},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
    {"top_k": 300, "temperature": 9},
    {"top_k": 5000},
    {"top_p": 0},
    {"top_p": 0.6, "temperature": 3},
    {"min_p": 1},
    {"typical_p": 0.5},
    {"top_n_sigma": 1.5, "temperature": 5},
    {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"xtc_probability": 1, "xtc_threshold": 0.9},
    *({"mirostat": kind, "surprise_limit": limit} for kind in (1, 2) for limit in (-3, 6)),
    {"repeat_penalty": 1.4},
    {"presence_penalty": 0.7, "frequency_penalty": 0.3},
    {"dry_multiplier": 0.8},
    {"bias": {5: 9.0, int(HISTORY[1]): -math.inf}},
    {"allowed": [3, 31, 32, 1002], "top_k": 2},
]


@pytest.mark.parametrize("backend", sweep(list(BACKENDS)[1:], quick=[BEST]))
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_native_draws_equal_the_reference(settings, backend):
    logits = np.arange(ROWS) % 4
    actual, expected = (sample(name, logits, rows=96, **settings) for name in (backend, "reference"))
    np.testing.assert_array_equal(actual["token"], expected["token"])
    np.testing.assert_allclose(actual["logprob"], expected["logprob"], atol=1e-5)
    np.testing.assert_allclose(actual["surprise"], expected["surprise"], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "processor"),
    [
        ({"top_k": 7}, transformers.TopKLogitsWarper(7)),
        ({"top_p": 0.8}, transformers.TopPLogitsWarper(0.8)),
        ({"min_p": 0.03}, transformers.MinPLogitsWarper(0.03)),
        ({"typical_p": 0.4}, transformers.TypicalLogitsWarper(0.4)),
    ],
)
def test_cuts_keep_what_transformers_keeps(settings, processor):
    kept = processor(None, torch.tensor(LOGITS[:1])).isfinite().nonzero()[:, 1].tolist()
    assert set(sample(BEST, temperature=1e4, **settings)["token"].tolist()) == set(kept)


def test_the_repeat_penalty_is_that_of_transformers():
    penalized = transformers.RepetitionPenaltyLogitsProcessor(1.3)(
        torch.tensor(HISTORY[None, 20:40]), torch.tensor(LOGITS[:1])
    )
    picks = sample(BEST, seen=40, repeat_penalty=1.3)
    np.testing.assert_allclose(picks["surprise"] * -math.log(2), penalized.log_softmax(1)[0, picks["token"]], atol=1e-4)


def test_draws_follow_the_softmax():
    ids = np.argsort(-LOGITS[0])[:6]
    expected = ROWS * torch.tensor(LOGITS[0, ids] / 1.5).softmax(0).numpy()
    counts = np.bincount(sample(BEST, top_k=6, temperature=1.5)["token"], minlength=VOCABULARY)[ids]
    assert ((counts - expected) ** 2 / expected).sum() < 15.1  # the 99th percentile of chi-squared with 5 degrees


@pytest.mark.parametrize("backend", ["reference", BEST, "webgpu"])
@pytest.mark.parametrize(("logits", "count"), [(0, 1), (0, 128), (3, 20)])
def test_top_logprobs_are_the_models_own_and_ties_go_by_id(backend, logits, count):
    sample(backend, logits, rows=1, top_logprobs=count, bias={9: 50.0}, temperature=0.3)
    step = compiled(backend)[0]
    expected = torch.tensor(LOGITS[logits]).log_softmax(0).numpy()
    assert set(step.top_ids[0, :count]) == set(np.argsort(-LOGITS[logits], kind="stable")[:count])
    np.testing.assert_allclose(step.top_logprobs[0, :count], expected[step.top_ids[0, :count]], atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", BEST, "webgpu"])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("case", [{"logits": 4}, {"logits": 5}, {"allowed": []}], ids=str)
def test_nothing_is_picked_from_damaged_logits_or_an_empty_mask(backend, temperature, case):
    assert sample(backend, rows=1, temperature=temperature, **case)["token"] == NONE
