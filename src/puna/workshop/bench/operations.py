"""Times the cases of the back ends' table at a real model's sizes."""

import math
import time
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from puna.backends import Program
from puna.backends.cases import CASES, Case, CompiledCase
from puna.backends.cases.harness import DISTINCT_ROWS
from puna.engine.loading import open_backend
from puna.engine.memory_plan import STEP_TOKENS
from puna.errors import RequestError
from puna.graph.layout import PAGE
from puna.options.loading import Settings
from puna.system import usable_cores
from puna.workshop.bench.rates import Line

_RUN_SECONDS = 0.02


def matching(pattern: str) -> list[Case]:
    words = set(pattern.lower().replace(",", " ").split())
    found = [case for case in CASES if words <= set(repr(case).lower().replace(",", " ").split())]
    if not found:
        operations = ", ".join(dict.fromkeys(case.operation for case in CASES))
        raise RequestError(f"no case has the words {pattern!r}; give a weight format or one of {operations}")
    return found


def sweep(
    cases: list[Case],
    settings: dict[str, Any],
    threads: list[int] | None,
    depths: list[int],
    counts: list[int],
    runs: int,
) -> Iterator[Line]:
    if max(counts) > STEP_TOKENS:
        raise RequestError(f"a step holds at most {STEP_TOKENS} tokens; ask for fewer")
    for case, cores in product(cases, threads or [usable_cores()]):
        # A back end keeps the weights that it has seen, so each case gets a new one.
        backend = open_backend(Settings(**settings, threads=cores))
        compiled = CompiledCase(case, backend, sequences=1, context=max(depths) + max(counts), large=True)
        for depth, tokens in product(depths, counts):
            compiled.prepare([range(depth, depth + tokens)])
            compiled.program.run()  # warms up
            seconds = median(_seconds(compiled.program) for _ in range(runs))
            yield {
                "case": repr(case),
                "threads": cores,
                "depth": depth,
                "tokens": tokens,
                "microseconds": round(1e6 * seconds, 1),
                "GB/s": round(_bytes_touched(compiled, tokens, depth) / seconds / 1e9, 2),
                "GMAC/s": round(compiled.builder.multiplies * tokens / seconds / 1e9, 2) or None,
            }


def _seconds(program: Program) -> float:
    start = time.perf_counter()
    steps = 0
    elapsed = 0.0
    while elapsed < _RUN_SECONDS:
        program.run()
        steps = steps + 1
        elapsed = time.perf_counter() - start
    return elapsed / steps


def _bytes_touched(compiled: CompiledCase, tokens: int, depth: int) -> float:
    result = compiled.graph.values[-1]
    layout = compiled.builder.layout
    rows = 4 * tokens * sum(value.width for value in (result, *result.inputs))
    state = sum(cache.page_bytes for cache in layout.caches) * (depth + tokens) / PAGE + 8 * layout.slot_floats
    weights = [tensor for tensor in compiled.graph.tensors if tensor.name == "weight"]
    # A token uses all of a dense weight, but a random share of the experts.
    share = compiled.builder.multiplies / max(1, sum(math.prod(tensor.shape) for tensor in weights))
    used = 1 - (1 - min(1, share)) ** min(tokens, DISTINCT_ROWS)
    return rows + state + used * sum(tensor.data.size for tensor in weights)
