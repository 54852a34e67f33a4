"""Sweeps of prefill and decode rates, and the comparison of two saved sweeps."""

from collections.abc import Callable, Iterator
from itertools import groupby, product
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec

import puna
from puna.errors import RequestError
from puna.system import usable_cores
from puna.workshop.bench.machine import processor_name
from puna.workshop.bench.timing import Rates, time_generation

if TYPE_CHECKING:
    from puna import Model

VERSION = 1

Line = dict[str, float | str | None]
_Rate = Annotated[float, msgspec.Meta(ge=0)]


class Workload(NamedTuple):
    threads: int
    streams: int
    depth: int
    prompt: int
    tokens: int


class _Result(msgspec.Struct):
    threads: int
    streams: int
    depth: int
    prompt: int
    tokens: int
    prefill: _Rate
    decode: _Rate


class SavedSweep(msgspec.Struct):
    version: Literal[1]
    model: str
    processor: str
    puna: str
    results: list[_Result]

    def describe(self) -> str:
        return f"{self.model} on {self.processor}, puna {self.puna}"

    def rates(self) -> dict[Workload, Rates]:
        return {
            Workload(r.threads, r.streams, r.depth, r.prompt, r.tokens): Rates(r.prefill, r.decode)
            for r in self.results
        }


def heading(model: str) -> dict[str, str]:
    return {"model": model, "processor": processor_name(), "puna": puna.__version__}


def workloads(
    threads: list[int] | None, streams: list[int], depths: list[int], prompts: list[int], tokens: int
) -> list[Workload]:
    return [Workload(*numbers, tokens) for numbers in product(threads or [usable_cores()], streams, depths, prompts)]


def sweep(load: Callable[[int], "Model"], workloads: list[Workload], runs: int) -> Iterator[Line]:
    """The median rates of each workload, as they are measured. `load` is given a number of threads."""
    for threads, group in groupby(workloads, lambda workload: workload.threads):
        with load(threads) as model:
            time_generation(model, prompt=min(32, model.context // 2), tokens=1)  # warms up
            for workload in group:
                timed = [
                    time_generation(model, workload.prompt, workload.tokens, workload.depth, workload.streams)
                    for _ in range(runs)
                ]
                yield workload._asdict() | {
                    phase: round(median(rates), 2) for phase, rates in zip(Rates._fields, zip(*timed))
                }


def parse(text: str, name: str) -> SavedSweep:
    try:
        return msgspec.json.decode(text, type=SavedSweep)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{name} is not a run saved by `puna bench --format json`: {error}") from error


def compare(old: SavedSweep, new: SavedSweep) -> Iterator[Line]:
    """A line for each workload of either run. What one of them lacks is None."""
    before = old.rates()
    after = new.rates()
    for workload in before | after:
        line: Line = workload._asdict()
        for phase in Rates._fields:
            a, b = (getattr(rates.get(workload), phase, None) for rates in (before, after))
            line |= {f"{phase}_old": a, f"{phase}_new": b, f"{phase}_ratio": round(b / a, 3) if a and b else None}
        yield line
