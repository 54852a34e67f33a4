"""The measurements of the interface `engine`. Each takes the testbed and a model's file, and returns figures."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import texts
from ceilings import Needs

import puna
from comparison.engines import PUNA
from comparison.figures import against_peers
from comparison.workers.protocol import Unsupported
from puna.system import available_memory

DECODED = 64
_MIB = 1 << 20


def _job(bed, method, path, **arguments):
    return {"method": method, "path": path, "threads": bed.threads, **arguments}


def _medians(bed, job, engines=None):
    return bed.medians(engines or bed.engines("engine"), lambda: job)


def _limited(figures, limit):
    """`limit` gives the most that puna's figure may be, from the peer's."""
    return [figure if figure.baseline is None else replace(figure, limit=limit(figure.baseline)) for figure in figures]


def generation(bed, path, prompt=512, streams=1, targets=(None, None), sample=False):
    results = _medians(bed, _job(bed, "generate", path, prompt=prompt, tokens=DECODED, streams=streams, sample=sample))
    needs = Needs(path)
    ceilings = needs.prefill_limit(bed.ceilings), needs.decode_limit(bed.ceilings, prompt + DECODED / 2, streams)
    return [
        figure
        for phase, target, ceiling in zip(("prefill", "decode"), targets, ceilings)
        for figure in against_peers(f"{phase}, tokens/s", results, phase, target_ratio=target, ceiling=ceiling)
    ]


def oversize(bed, path, share):
    """Ballast leaves memory for only this share of the file. llama.cpp would be killed if it repacked its weights."""
    ballast = np.ones(available_memory() - int(share * path.stat().st_size), np.uint8)
    job = _job(bed, "generate", path, prompt=33, tokens=6, streams=1, sample=True)
    results = _medians(bed, job, [PUNA, replace(bed.llama_cpp, settings={"repack": False})])
    del ballast
    phases = ("prefill", "decode")
    return [figure for each in phases for figure in against_peers(f"{each}, tokens/s", results, each, target_ratio=1)]


def embedding(bed, path, count=128, words=62, target=2):
    results = _medians(bed, _job(bed, "embed", path, texts=texts.random_texts(count, words)))
    ceiling = Needs(path).prefill_limit(bed.ceilings)
    return against_peers(f"{count} texts, tokens/s", results, "rate", target_ratio=target, ceiling=ceiling)


def denoising(bed, path):
    """A diffusion model's step is the logits of its whole text."""
    results = _medians(bed, _job(bed, "logits", path, ids=list(range(2, 203)), out=os.devnull))
    return against_peers("a step over 201 tokens, tokens/s", results, "rate", target_ratio=1.5)


def start(bed, path):
    job = _job(bed, "chat", path, messages=texts.conversation(texts.QUESTION), tokens=1)
    PUNA.run(**job)  # compiles the kernels, and brings the file into memory
    results = _medians(bed, job, [*bed.engines("engine"), replace(PUNA, name="cold", cold=True)])
    first_ever = {"puna": results.pop("cold")}
    warm = against_peers("start to first token, s", results, "finished", lower_is_better=True)
    cold = against_peers("the first run ever, s", results | first_ever, "finished", lower_is_better=True)
    return _limited(warm, lambda theirs: theirs) + _limited(cold, lambda theirs: theirs + 5)


def memory(bed, path):
    job = _job(bed, "chat", path, messages=texts.conversation(texts.LONG_QUESTION))
    PUNA.run(**job, tokens=1)  # compiles the kernels
    results = _medians(bed, job | {"tokens": DECODED, "watch_memory": True})
    limit = 1.15 * path.stat().st_size + results["puna"][0]["length"] * Needs(path).cache_per_token + 200 * _MIB
    peaks = {name: [{"peak": run["memory"] / _MIB} for run in variants] for name, variants in results.items()}
    return against_peers("peak memory, MiB", peaks, "peak", lower_is_better=True, limit=limit / _MIB)


def divergence(bed, path, float32, **settings):
    """llama.cpp computes the logits of the model `float32`, so no error of puna's can cancel."""
    ids = puna.load_tokenizer(path).tokenize(f"{texts.PROSE}\n\n{texts.CODE}", add_special=True)
    exact_path = bed.float32 or bed.model(float32)
    exact = _logprobs(bed.llama_cpp, _job(bed, "logits", exact_path, ids=ids, flash=False, kv_type="f32"))
    job = _job(bed, "logits", path, ids=ids, **settings)
    results = {}
    for engine in bed.engines("engine"):
        with suppress(Unsupported):
            found = (_logprobs(variant, job) for variant in engine.variants("logits"))
            results[engine.name] = [{"kl": float((np.exp(exact) * (exact - x)).sum(axis=1).mean())} for x in found]
    figures = against_peers("mean KL divergence", results, "kl", lower_is_better=True)
    return _limited(figures, lambda theirs: 1.1 * theirs + 0.0001)


def _logprobs(engine, job):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits")
        engine.run(**job, out=out)
        logits = np.fromfile(out, np.float32).reshape(len(job["ids"]), -1).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def drafting(bed, path, draft, temperature, target):
    job = _job(bed, "chats", path, draft=bed.model(draft), requests=texts.CHAT_REQUESTS, temperature=temperature)
    runs = _medians(bed, job, [PUNA])["puna"]
    results = {"puna": runs, "puna without speculation": [{"drafted": run["plain"]} for run in runs]}
    return against_peers("whole replies with a draft, tokens/s", results, "drafted", target_ratio=target)


def speculation(bed, path, request, target):
    plain = replace(PUNA, name="puna without speculation", settings={"speculate": False})
    speculating = replace(PUNA, settings={"speculate": True})
    results = _medians(bed, _job(bed, "answer", path, request=request, tokens=256), [plain, speculating])
    return against_peers("speculative decode, tokens/s", results, "decode", target_ratio=target)
