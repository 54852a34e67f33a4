"""The rows of the comparison: what each measures, on which file, and its target."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import texts
from ceilings import Ceilings, Needs
from engines import PUNA, Engine
from shapes import SHAPES

import puna

DECODED = 64
MIB = 1 << 20


@dataclass(frozen=True)
class Figure:
    """`baseline` is llama.cpp's figure, except for speculation, where it is puna's without."""

    measure: str
    baseline: float
    puna: float
    target_ratio: float | None = None  # the least that puna's figure over the baseline may be
    limit: float | None = None  # the most that puna's figure may be
    ceiling: float | None = None  # the figure that the machine would allow

    @property
    def met(self):
        if self.limit is not None:
            return self.puna <= self.limit
        return None if self.target_ratio is None else self.puna >= self.target_ratio * self.baseline


@dataclass(frozen=True)
class Trial:
    """One file, to be run by both engines."""

    path: Path
    peer: Engine
    threads: int
    runs: int
    ceilings: Ceilings
    float32_path: Callable[[], Path]

    def ours(self, job, **arguments):
        return partial(PUNA.run, job, **{"path": self.path, "threads": self.threads, **arguments})

    def theirs(self, job, **arguments):
        """The job with flash attention off and on."""
        arguments = {"path": self.path, "threads": self.threads, **arguments}
        return [partial(self.peer.run, job, flash=flash, **arguments) for flash in (False, True)]

    def medians(self, *contenders):
        """The contenders take turns, so that a slow spell of the machine falls on them all."""
        rounds = [[contender() for contender in contenders] for _ in range(self.runs)]
        return [{key: median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds)]


def generation(trial, prompt=512, streams=1, targets=(None, None), sample=False):
    job = {"prompt": prompt, "tokens": DECODED, "streams": streams, "sample": sample}
    ours, *theirs = trial.medians(trial.ours("generate", **job), *trial.theirs("generate", **job))
    needs = Needs(trial.path)
    ceilings = needs.prefill_limit(trial.ceilings), needs.decode_limit(trial.ceilings, prompt + DECODED / 2, streams)
    return [
        Figure(f"{phase}, tokens/s", max(rates[phase] for rates in theirs), ours[phase], target, ceiling=ceiling)
        for phase, target, ceiling in zip(("prefill", "decode"), targets, ceilings)
    ]


def embedding(trial, count=128, words=62, target=2):
    given = texts.random_texts(count, words)
    peers = [peer for together in (1, 8) for peer in trial.theirs("embed", texts=given, together=together)]
    ours, *theirs = (result["rate"] for result in trial.medians(trial.ours("embed", texts=given), *peers))
    ceiling = Needs(trial.path).prefill_limit(trial.ceilings)
    return [Figure(f"{count} texts, tokens/s", max(theirs), ours, target, ceiling=ceiling)]


def denoising(trial):
    """A diffusion model's step is the logits of its whole text."""
    job = {"ids": list(range(2, 203)), "out": os.devnull}
    ours, *theirs = trial.medians(trial.ours("logits", **job), *trial.theirs("logits", **job))
    return [Figure("a step over 201 tokens, tokens/s", max(result["rate"] for result in theirs), ours["rate"], 1.5)]


def start(trial):
    job = {"messages": texts.conversation(texts.QUESTION), "tokens": 1}
    usual = trial.ours("chat", **job)

    def first_ever():
        with tempfile.TemporaryDirectory() as home:
            return usual(environment={"PUNA_HOME": home})

    def timed(contender):
        result = contender()
        return {"seconds": result["finished"] - result["started"]}

    usual()  # compiles the kernels, and brings the file into memory
    contenders = [partial(timed, contender) for contender in (usual, first_ever, *trial.theirs("chat", **job))]
    warm, cold, *theirs = (result["seconds"] for result in trial.medians(*contenders))
    return [
        Figure("start to first token, s", min(theirs), warm, limit=min(theirs)),
        Figure("the first run ever, s", min(theirs), cold, limit=min(theirs) + 5),
    ]


def memory(trial):
    job = {"messages": texts.conversation(texts.LONG_QUESTION), "tokens": DECODED, "watch_memory": True}
    trial.ours("chat", messages=job["messages"], tokens=1)()  # compiles the kernels
    ours, *theirs = trial.medians(trial.ours("chat", **job), *trial.theirs("chat", **job))
    limit = 1.15 * trial.path.stat().st_size + ours["length"] * Needs(trial.path).cache_per_token + 200 * MIB
    peak = min(result["memory"] for result in theirs)
    return [Figure("peak memory, MiB", peak / MIB, ours["memory"] / MIB, limit=limit / MIB)]


def divergence(trial):
    """llama.cpp computes the float32 model's logits, so no error of puna's can cancel."""
    ids = puna.load_tokenizer(trial.path).tokenize(f"{texts.PROSE}\n\n{texts.CODE}", add_special=True)
    with tempfile.TemporaryDirectory() as folder:
        job = {"ids": ids, "out": Path(folder, "logits")}

        def log_probabilities(contender):
            contender()
            logits = np.fromfile(job["out"], np.float32).reshape(len(ids), -1).astype(np.float64)
            logits -= logits.max(axis=1, keepdims=True)
            return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

        exact = log_probabilities(trial.theirs("logits", path=trial.float32_path(), float32_cache=True, **job)[0])
        ours, *theirs = (
            float((np.exp(exact) * (exact - log_probabilities(contender))).sum(axis=1).mean())
            for contender in (trial.ours("logits", **job), *trial.theirs("logits", **job))
        )
    return [Figure("mean KL divergence", min(theirs), ours, limit=1.1 * min(theirs) + 0.0001)]


def speculation(trial, request, target):
    contenders = [trial.ours("answer", request=request, tokens=256, speculate=on) for on in (False, True)]
    off, on = (result["decode"] for result in trial.medians(*contenders))
    return [Figure("decode against puna without speculation, tokens/s", off, on, target)]


class Row(NamedTuple):
    model: str
    measure: Callable[[Trial], list[Figure]]


_MAIN = "1.7b-q4_k_m"
_TARGETS = {
    _MAIN: (2.2, 1.8),
    "1.7b-q4_0": (2.2, 1.8),
    "1.7b-iq4_xs": (1.5, 2.0),
    "1.7b-q8_0": (1.8, 1.5),
    "360m-q8_0": (1.8, 2.0),
    "135m-q8_0": (1.7, 2.2),
    "360m-f16": (1.2, 1.5),
}
ROWS = {
    **{model: Row(model, partial(generation, targets=targets)) for model, targets in _TARGETS.items()},
    "depth": Row("360m-q4_0", partial(generation, prompt=4096, targets=(2.0, 2.8))),
    "streams": Row(_MAIN, partial(generation, prompt=32, streams=8, targets=(2.2, 3.0))),
    "embed": Row("minilm-f16", embedding),
    "start": Row(_MAIN, start),
    "memory": Row(_MAIN, memory),
    **{f"kl-{type}": Row(f"135m-{type}", divergence) for type in ("q8_0", "q4_k_m", "q4_0")},
    "kl-1.7b": Row(_MAIN, divergence),
    **{
        name: Row(f"random-{name}", partial(generation, prompt=100, targets=(1.3, 1.3)))
        if shape.format
        else Row(f"random-{name}", partial(generation, prompt=301, targets=(1.8, 1.5), sample=True))
        for name, shape in SHAPES.items()
    },
    "latent-depth": Row("random-latent", partial(generation, prompt=3000, targets=(1.5, 1.5), sample=True)),
    "embedding": Row("random-embedding", partial(embedding, count=12, words=12, target=1.5)),
    "diffusion": Row("random-diffusion", denoising),
    "rewrite-text": Row(_MAIN, partial(speculation, request=texts.REWRITE_TEXT, target=1.8)),
    "rewrite-code": Row(_MAIN, partial(speculation, request=texts.REWRITE_CODE, target=1.8)),
    "free-prose": Row(_MAIN, partial(speculation, request=texts.FREE_PROSE, target=0.97)),
}
