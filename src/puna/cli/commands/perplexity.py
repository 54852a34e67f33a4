from dataclasses import asdict
from typing import Any

import click

import puna
from puna.cli.flags import WithFlags, given, measuring_flags
from puna.cli.progress import progress_bar
from puna.cli.tables import write_fields
from puna.cli.terminal import read_text, write_json


@click.command(cls=WithFlags, flags=measuring_flags)
@click.argument("name", metavar="MODEL")
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--base", metavar="MODEL|FILE", help="A model or saved logits to compare with.")
@click.option("--context", type=int, help="Tokens in a chunk. [512]")
@click.option("--stride", type=int, help="Start a chunk every so many tokens, and score its last so many.")
@click.option("--chunks", type=int, help="Stop after so many.")
@click.option("--save", metavar="FILE", help="Write the logits, for a later --base.")
@click.option(
    "--save-format", type=click.Choice(["puna", "llama.cpp"]), help="puna's is exact; llama.cpp's is half the size."
)
@click.option(
    "--tolerance", type=click.FloatRange(0), help="Fail if a log-probability differs from the base's by more than this."
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def perplexity(name: str, file: str | None, tolerance: float | None, as_json: bool, **values: Any) -> None:
    """Measure how well a model predicts a text, and how closely it follows a base model.

    FILE is UTF-8 text, or - for piped input. Saved logits bring their own text.
    """
    if tolerance is not None and not values["base"]:
        raise click.UsageError("--tolerance needs --base")
    if values["save_format"] and not values["save"]:
        raise click.UsageError("--save-format needs --save")
    with progress_bar("Measuring") as progress:
        result = puna.perplexity(name, read_text(file) if file else None, progress=progress, **given(values))
    if as_json:
        write_json(asdict(result))
    else:
        write_fields(_fields(result))
    if tolerance is not None and result.base and not result.base.difference <= tolerance:
        raise click.ClickException(
            f"a log-probability differs by {result.base.difference:.3g}, more than {tolerance:g}"
        )


def _fields(result: "puna.Perplexity") -> dict[str, str]:
    fields = {
        "Scored": f"{result.tokens} tokens in {result.chunks} chunk{'s' * (result.chunks > 1)}",
        "Perplexity": f"{result.perplexity:.4f} +/- {result.error:.4f}",
    }
    if not (base := result.base):
        return fields
    spread = f"median {base.kl_median:.6f}, 99% {base.kl_99:.6f}, most {base.kl_max:.6f}"
    return fields | {
        "Base": f"{base.perplexity:.4f}, so the ratio is {result.perplexity / base.perplexity:.4f}",
        "KL": f"{base.kl:.6f} +/- {base.kl_error:.6f}; {spread}",
        "Same top": f"{base.same_top:.2%}",
        "Difference": f"at most {base.difference:.3g} in a log-probability",
    }
