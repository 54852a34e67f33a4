"""What the cases of one run share: the user's choices, the open engines, and the way that engines take turns."""

import shutil
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

import click
from ceilings import measure_ceilings

from comparison.engines import LlamaCpp
from comparison.feature_inputs import FeatureInputs
from comparison.model_files import model_file
from comparison.peers import ENGINES
from comparison.workers.protocol import Unsupported

_REST_SECONDS = 0.1  # for the engine before to unload, or to stop spinning


@dataclass(kw_only=True)
class Testbed:
    stack: ExitStack  # which closes the engines
    scratch: Path
    interfaces: set[str]
    peers: tuple[str, ...]
    programs: dict[str, str]
    llama_cpp: LlamaCpp  # It quantizes the files and gives the float32 logits, even if it is not among the peers.
    threads: int
    runs: int
    quick: bool
    models: Path
    file: Path | None  # which replaces the model of every engine case
    float32: Path | None

    def __post_init__(self):
        self._open = {}

    def program(self, peer):
        if not (found := shutil.which(self.programs.get(peer, peer))):
            raise click.UsageError(f"{peer} was not found; give its --program, or choose others with --peer")
        return found

    def engine(self, name, interface):
        if (name, interface) not in self._open:
            self._open[name, interface] = ENGINES[name][interface](self)
        return self._open[name, interface]

    def engines(self, interface):
        """puna, and then the chosen peers that have this interface."""
        return [self.engine(name, interface) for name in ("puna", *self.peers) if interface in ENGINES[name]]

    def model(self, name):
        return model_file(self.models, name, self.llama_cpp).absolute()

    @cached_property
    def ceilings(self):
        return measure_ceilings(self.threads)

    @cached_property
    def inputs(self):
        """Models enter a store through its server, which the other interfaces then share."""
        stores = self.engines("http") if self.interfaces & {"cli", "http"} else [self.engine("puna", "http")]
        return FeatureInputs(self, stores)

    def medians(self, engines, next_job, enough_seconds=float("inf")):
        """By each engine's name, the median results of each of its variants. One that cannot do the job is left out.

        The engines take turns, so that a slow spell of the machine falls on them all. Each round has a job of its own,
        and there are no more once an engine has taken `enough_seconds`.
        """
        results = defaultdict(list)
        for _ in range(self.runs):
            job = next_job()
            variants = [variant for engine in engines for variant in engine.variants(job["method"])]
            for number, variant in enumerate(variants):
                time.sleep(_REST_SECONDS)
                with suppress(Unsupported):
                    result = variant.run(**job)
                    results[variant.name, number].append(_extrapolated(result, job))
            if any(sum(run["seconds"] for run in runs) >= enough_seconds for runs in results.values()):
                break
        by_name = defaultdict(list)
        for (name, _), runs in results.items():
            by_name[name].append({key: median(run[key] for run in runs) for key in runs[0]})
        return by_name


def _extrapolated(result, job):
    """A peer's sampled reply that ends early is counted as if it had gone on at the same rate."""
    if result.get("generated") and "tokens" in job:
        return result | {"seconds": result["seconds"] * job["tokens"] / result["generated"]}
    return result
