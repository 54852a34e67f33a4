import json

import click

import puna
from puna.cli.terminal import read_text, write, write_json


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("text", required=False)
@click.option("--add-special", is_flag=True, help="Add the opening and closing tokens that the model expects.")
@click.option("--parse-special", is_flag=True, help="Let the text spell control tokens.")
@click.option(
    "--show",
    type=click.Choice(["ids", "pieces", "count"]),
    default="ids",
    help="A JSON list of ids (the default), a line for each token, or only their number.",
)
def tokenize(name: str, text: str | None, add_special: bool, parse_special: bool, show: str) -> None:
    """Show the tokens of a text, or of piped input."""
    tokenizer = puna.load_tokenizer(name)
    ids = tokenizer.tokenize(
        read_text() if text is None else text, add_special=add_special, parse_special=parse_special
    )
    if show == "pieces":
        pieces = (tokenizer.piece(token).decode(errors="backslashreplace") for token in ids)
        write("".join(f"{token}\t{json.dumps(piece, ensure_ascii=False)}\n" for token, piece in zip(ids, pieces)))
    else:
        write_json(ids if show == "ids" else len(ids))
