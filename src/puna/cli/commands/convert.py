import click

from puna.cli.progress import progress_bar


@click.command()
@click.argument("folder")
@click.option("--output", "-o", required=True, metavar="OUT.gguf", help="The file to write.")
@click.option("--type", help="Such as f16, q8_0 or q4_k_m. By default, the precision of the folder's weights.")
@click.option("--base", metavar="FOLDER|GGUF", help="The model of a PEFT adapter. By default, the one that it names.")
def convert(folder: str, output: str, type: str | None, base: str | None) -> None:
    """Convert a Hugging Face folder, or a PEFT adapter, to a GGUF file."""
    from puna.workshop.convert.api import convert

    with progress_bar("Converting") as progress:
        convert(folder, output, type, progress, base=base)
