from collections import Counter
from typing import Any

import click

import puna
from puna.cli.flags import FILE, parse_size
from puna.cli.progress import progress_bar
from puna.cli.tables import size, write_fields, write_table


def _overrides(ctx: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    overrides = {pattern: format for pattern, _, format in (text.rpartition("=") for text in texts) if pattern}
    if len(overrides) < len(texts):
        raise click.BadParameter("write it as PATTERN=FORMAT, with each pattern once")
    return overrides


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("out")
@click.argument("type", required=False)
@click.option("--size", type=parse_size, metavar="SIZE", help="In place of TYPE, the best within a size such as 900MB.")
@click.option("--imatrix", type=FILE, help="An importance matrix, from `puna imatrix` or llama.cpp.")
@click.option(
    "--override",
    "overrides",
    multiple=True,
    callback=_overrides,
    metavar="PATTERN=FORMAT",
    help="For the matrices in whose names a regular expression is found, as in attn_v=q8_0. Repeatable.",
)
@click.option("--pure", is_flag=True, help="Give every matrix the type's main format.")
@click.option("--requantize", is_flag=True, help="Allow weights that are already quantized.")
@click.option("--dry-run", is_flag=True, help="List each tensor's format, and write nothing.")
@click.option("--threads", type=int, help="By default, one for each physical core.")
def quantize(name: str, out: str, type: str | None, **options: Any) -> None:
    """Write a model in smaller formats. TYPE is a mix such as Q4_K_M."""
    with progress_bar("Measuring") as measuring, progress_bar("Quantizing") as progress:
        result = puna.quantize(name, out, type, progress=progress, measuring=measuring, **options)
    changes = result.tensors
    if options["dry_run"]:
        write_table([[n, " x ".join(map(str, c.shape)), c.before, c.after, f"{c.size:,}"] for n, c in changes.items()])
    counts = Counter(change.after for change in changes.values())
    write_fields(
        {
            "size": f"{size(result.size)} ({result.size:,} bytes)",
            "bits a weight": f"{result.bits_per_weight:.2f}",
            "tensors": ", ".join(f"{count} {format}" for format, count in counts.most_common()),
        }
    )
