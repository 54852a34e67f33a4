from dataclasses import asdict
from typing import Any

import click

import puna
from puna.cli.flags import FILE, WithFlags, given, measuring_flags
from puna.cli.progress import progress_bar
from puna.cli.tables import write_fields
from puna.cli.terminal import write_json


@click.command(cls=WithFlags, flags=measuring_flags)
@click.argument("name", metavar="MODEL")
@click.argument("file", type=FILE)
@click.option(
    "--answers",
    type=click.Choice(["letter", "from-0", "from-1", "text"]),
    help="How an answer names its choice, where more than one way would do.",
)
@click.option("--context", type=int, help="The most tokens in a question with a choice.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON, with those of each question.")
def evaluate(name: str, file: str, as_json: bool, **values: Any) -> None:
    """Score a model on multiple-choice questions.

    FILE is JSON Lines with question, choices and answer, or CSV with the columns question, A, B, ... and answer.
    """
    with progress_bar("Scoring") as progress:
        result = puna.evaluate(name, file, progress=progress, **given(values))
    if as_json:
        write_json(asdict(result))
        return
    write_fields(
        {
            "Questions": len(result.questions),
            "Accuracy": f"{result.accuracy:.2%} +/- {result.error:.2%}",
            "Normalized": f"{result.normalized:.2%} +/- {result.normalized_error:.2%}",
            "Chance": f"{result.chance:.2%}",
        }
    )
