from pathlib import Path
from typing import Any

import click

from puna.cli.flags import FILE, WithFlags, given, setting_flags
from puna.cli.progress import progress_bar
from puna.cli.terminal import note

_SOME_FAILED = 3  # 1 says that the job itself failed


@click.command(cls=WithFlags, flags=setting_flags)
@click.argument("source", metavar="INPUT", type=FILE)
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The file of results.")
@click.option("--model", metavar="MODEL", help="Use this, whatever the lines name.")
def batch(source: str, output: str, model: str | None, **values: Any) -> None:
    """Answer a file of requests in OpenAI's batch format.

    A bad line becomes an error line, and makes the exit status 3. The same command resumes a job that was interrupted,
    and tries again the requests that the server failed.
    """
    from puna.batch import job

    with progress_bar("Answering") as progress:
        tally = job.run(Path(source), Path(output), model, given(values), progress)
    note(f"{output} has {tally.results} results: {tally.errors} are errors, and {tally.earlier} were there before.")
    if tally.errors:
        raise click.exceptions.Exit(_SOME_FAILED)
