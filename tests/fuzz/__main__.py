import sys
import tempfile
import time
from itertools import count, islice, takewhile
from pathlib import Path

import click

from fuzz import campaign
from fuzz.worker import TARGETS


@click.command()
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seed", default=0)
@click.option("--first", default=0, help="The number of the first case.")
@click.option("--cases", default=1000, show_default=True, help="The most for each target.")
@click.option("--seconds", default=60.0, show_default=True, help="The most for each target.")
@click.option("--seeds", type=Path, help="A folder in which to keep the sound files between runs.")
def main(targets, seed, first, cases, seconds, seeds):
    """Fuzz some TARGETS, or all. Each kind of fault is shown once."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (seeds := seeds or Path(scratch, "seeds")).exists():
            from fuzz.seeds import make_all

            make_all(seeds)
        faults = 0
        for name in targets or TARGETS:
            end = time.monotonic() + seconds
            numbers = takewhile(lambda _, end=end: time.monotonic() < end, islice(count(first), cases))
            tally = campaign.run(name, seeds, seed, numbers)
            print(f"== {name}: {tally.cases} cases, {len(tally.faults)} kinds of fault")
            print(f"{tally.refusals.total()} were refused, mostly: {tally.refusals.most_common(3)}")
            print(f"The slowest took {tally.slowest[0]:.1f} s: {tally.slowest[1][:400]}")
            for kind, example in tally.faults.items():
                print(f"-- {kind}\n{example}", flush=True)
            faults += len(tally.faults)
    sys.exit(bool(faults))


main()
