"""Checks and times a GPU, with models that it makes itself, so it needs no network: `python benchmarks/gpu.py`.

It needs the extra `test`. Checks run side by side, and timings alone. A part that fails, crashes or hangs costs only
its own result. The status is 1 unless every part was done and is right.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import click
import psutil
from shapes import SHAPES, write_random_model

import puna
from puna.backends import devices
from puna.system import usable_cores
from puna.tools.benchmarking.timing import time_generation

_LONGEST_CHECK = 1 / 4  # of all the time
_LLAMA_7B = {"block_count": 32, "feed_forward_length": 11008, "attention.head_count_kv": 32, "context_length": 4096}
_TINY = {"block_count": 2, "embedding_length": 256, "feed_forward_length": 512, "context_length": 256}
_TINY |= {"attention.head_count": 2, "attention.head_count_kv": 2}
_TINY_EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}
_TARGETS = {("7B Q4_0", 1): "  (targets on an H100: 22,500 and 560)"}


class _Worker:
    """A process that is replaced after any failure, since a kernel's fault spoils a CUDA context for good."""

    def __init__(self):
        self._pool = None

    def attempt(self, name, function, seconds):
        """Prints the verdict on a function that gives errors and their bounds, and returns it."""
        verdict, text = self._judge(function, seconds) if seconds > 0 else ("skipped", "no time was left")
        print(f"{verdict:<8}{name}{text and ': '}{text}\n", end="", flush=True)
        return verdict

    def _judge(self, function, seconds):
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process = psutil.Process(self._pool.submit(os.getpid).result())
        try:
            results = self._pool.submit(function).result(seconds) or []
        except Exception as error:
            self.close()
            late = isinstance(error, TimeoutError)
            return ("late", f"stopped after {seconds:.0f} s") if late else ("WRONG", f"{type(error).__name__}: {error}")
        text = ", ".join(f"{error:.1e} of {bound:.1e}" for error, bound in results)
        return "right" if all(error <= bound for error, bound in results) else "WRONG", text

    def close(self):
        if self._pool:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
            self._pool.shutdown()
            self._pool = None


def _run_checks(checks, workers, deadline, longest):
    waiting = iter(checks.items())

    def work(_):
        with closing(_Worker()) as worker:
            return [worker.attempt(*check, min(longest, deadline - time.time())) for check in waiting]

    with ThreadPoolExecutor(workers) as pool:
        return [verdict for some in pool.map(work, range(workers)) for verdict in some]


def _shapes(tiny):
    def resized(shape, settings, **changes):
        small = {"vocabulary": 1000} if tiny else {}
        return replace(shape, settings=shape.settings | settings | (_TINY if tiny else {}), **changes | small)

    return {
        "7B Q4_0": resized(SHAPES["dense"], _LLAMA_7B, vocabulary=32000, format="Q4_0"),
        "7B Q4_K_M": resized(SHAPES["dense"], _LLAMA_7B, vocabulary=32000),
        "experts Q4_K_M": resized(SHAPES["experts"], {"context_length": 4096} | (_TINY_EXPERTS if tiny else {})),
    }


def _streams(tiny):
    return 1, 3 if tiny else 32


def _lengths(tiny):
    """Of a prompt, and of a reply."""
    return (20, 4) if tiny else (512, 128)


def _report(name, streams, time_once, runs):
    time_once()  # compiles
    prefill, decode = map(median, zip(*(time_once() for _ in range(runs))))
    print(f"{name}, {streams} at once: {prefill:,.0f} and {decode:,.1f}{_TARGETS.get((name, streams), '')}", flush=True)


def _time_model(driver, name, tiny):
    write_random_model(_shapes(tiny)[name], path := Path(tempfile.gettempdir(), "timed.gguf"))
    with puna.load(path, device=driver, speculate=False) as model:
        for streams in _streams(tiny):
            time_once = partial(time_generation, model, *_lengths(tiny), streams=streams)
            _report("tiny " * tiny + name, streams, time_once, 1 if tiny else 5)


def _time_transformers(tiny):
    import torch
    import transformers

    if not (tiny or torch.cuda.is_available()):
        print("transformers: not timed, since this torch cannot use the GPU")
        return
    shape, (prompt, tokens) = _shapes(tiny)["7B Q4_0"], _lengths(tiny)
    keys = "embedding_length", "feed_forward_length", "block_count", "attention.head_count"
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    config = transformers.LlamaConfig(vocab_size=shape.vocabulary, **dict(zip(names, map(shape.settings.get, keys))))
    with torch.device(place := "cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(streams, count):
        ids, start = torch.randint(shape.vocabulary, (streams, prompt), device=place), time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths).cpu()
        return time.perf_counter() - start

    def time_once(streams):
        first, whole = seconds(streams, 1), seconds(streams, tokens + 1)
        return streams * prompt / first, streams * tokens / (whole - first)

    for streams in _streams(tiny):
        _report(f"transformers bf16 on {place}", streams, partial(time_once, streams), 1 if tiny else 3)


def _time_all(driver, tiny, deadline):
    """Each part may take half of the time that is left, and the last all of it."""
    print("Tokens a second, reading {} and then writing {}:".format(*_lengths(tiny)), flush=True)
    parts = {name: partial(_time_model, driver, name, tiny) for name in _shapes(tiny)}
    parts["transformers"] = partial(_time_transformers, tiny)
    for i, (name, function) in enumerate(parts.items()):
        with closing(_Worker()) as worker:
            yield worker.attempt(f"timing {name}", function, (deadline - time.time()) / min(2, len(parts) - i))
        for model in Path(os.environ["TMPDIR"]).glob("*timed.gguf*"):
            model.unlink()


@click.command(help=__doc__)
@click.option("--device", "driver", type=click.Choice(list(devices.DRIVERS)), default="cuda", show_default=True)
@click.option("--only", default="", metavar="PATTERN", help="Do the checks whose names match, and 'speed' if it does.")
@click.option("--tiny", is_flag=True, help="Time models so small that a driver on the processor can run them.")
@click.option("--exhaustive", is_flag=True, help="Try every family in every format, which takes far longer.")
@click.option("--workers", type=click.IntRange(1), default=min(12, usable_cores()), help="For the checks.")
@click.option("--seconds", type=float, default=570, show_default=True, help="For everything. Timings keep two fifths.")
def main(driver, only, tiny, exhaustive, workers, seconds):
    deadline, timed, verdicts = time.time() + seconds, re.search(only, "speed"), []
    print(devices.find(driver, named=True)[0].identity, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}  # for the workers, which never clean up
        if only != "speed":
            from gpu_checks import every_check

            checks = {name: check for name, check in every_check(driver, exhaustive).items() if re.search(only, name)}
            verdicts += _run_checks(
                checks, workers, deadline - (0.4 * seconds if timed else 0), seconds * _LONGEST_CHECK
            )
        if timed:
            verdicts += _time_all(driver, tiny, deadline)
    print(", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).items()))
    sys.exit(set(verdicts) != {"right"})


if __name__ == "__main__":
    main()
