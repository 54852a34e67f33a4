"""Checks and times a GPU, with models that it makes itself, so it needs no network.

It runs each STAGE that is named, or all in order, and saves each as JSON after every result. A part that fails, crashes
or hangs costs only its own result. The status is 1 unless every part was done and is right. See docs/gpu.md.
"""

import os
import sys
import tempfile
from pathlib import Path

import click
from gpu_suite.runner import Setup
from gpu_suite.stages import STAGES, run_stage

_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("stages", metavar=f"[{'|'.join(STAGES)}]...", nargs=-1, type=click.Choice(list(STAGES)))
@click.option("--device", "driver", type=click.Choice(["cuda", "webgpu"]), default="cuda", show_default=True)
@click.option("--out", type=_FOLDER, default="gpu-results", show_default=True, help="The folder for STAGE.json.")
@click.option("--keep", type=_FOLDER, help="A folder in which models and kernels stay for the next run.")
@click.option("--only", default="", metavar="PATTERN", help="Do only the parts whose names match.")
@click.option("--tiny", is_flag=True, help="Time models so small that a driver on the processor can run them.")
@click.option("--exhaustive", is_flag=True, help="Try every family in every format, which takes far longer.")
@click.option("--workers", type=click.IntRange(1), default=min(12, os.cpu_count()), help="For the checks.")
@click.option("--seconds", type=float, default=540, show_default=True, help="The most for each stage.")
def main(stages, driver, out, keep, only, tiny, exhaustive, workers, seconds):
    out.mkdir(parents=True, exist_ok=True)
    verdicts = set()
    with tempfile.TemporaryDirectory(prefix="puna-gpu-") as temporary:
        work = keep or Path(temporary)
        work.mkdir(parents=True, exist_ok=True)
        for name in stages or STAGES:
            counts = run_stage(name, Setup(driver, tiny, exhaustive, str(work)), out, only, seconds, workers)
            summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
            print(f"{out / name}.json: {summary or 'nothing to do'}", flush=True)
            verdicts |= set(counts)
    sys.exit(verdicts != {"passed"})


if __name__ == "__main__":
    main()
