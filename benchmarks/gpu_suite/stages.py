"""The stages, in the order in which they run."""

import re
import time
import traceback
from dataclasses import dataclass

from gpu_suite.runner import Part, Results, function_named, run_parts


@dataclass(frozen=True)
class Stage:
    listers: tuple  # the functions that give its parts, each as "module.name"
    share: float  # of the stage's time, which is the most that one part may take
    parallel: bool = False  # timings run alone
    reused: bool = False  # whether one process runs many parts


_CHECKS = ("checks.operation_parts", "families.family_parts", "families.vision_parts")
STAGES = {
    "smoke": Stage(("stages.smoke_parts",), 1 / 2),
    "timings": Stage(("timings.gpu_parts",), 1 / 3),
    "kernels": Stage(("launches.launch_parts",), 1 / 4, reused=True),
    "variants": Stage(("variants.variant_parts",), 1 / 5),
    "threads": Stage(("timings.cpu_parts",), 1 / 4),
    "checks": Stage(_CHECKS, 1 / 4, parallel=True, reused=True),
    "sanitizer": Stage(("checks.sanitizer_parts",), 1 / 4, parallel=True),
}


def smoke_parts(setup):
    return [Part(name.replace("_", " "), f"checks.{name}") for name in ("environment", "first_use", "small_model")]


def run_stage(name, setup, out, only, seconds, workers):
    """Gives the number of parts with each verdict."""
    deadline = time.monotonic() + seconds
    stage = STAGES[name]
    results = Results(out / f"{name}.json", setup)
    parts = [part for lister in stage.listers for part in _listed(lister, setup, results) if re.search(only, part.name)]
    run_parts(parts, setup, results, deadline, seconds * stage.share, workers if stage.parallel else 1, stage.reused)
    return results.verdicts()


def _listed(lister, setup, results):
    """A library that is missing, or too old, costs only the parts that need it."""
    try:
        return list(function_named(lister)(setup))
    except Exception:
        results.update(lister, verdict="failed", error=traceback.format_exc())
        return []
