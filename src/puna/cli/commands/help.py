import click


@click.command(hidden=True)
@click.argument("words", metavar="[COMMAND]", nargs=-1)
@click.pass_context
def help(ctx: click.Context, words: tuple[str, ...]) -> None:
    """The same as --help."""
    root = ctx.find_root()
    root.command.main([*words, "--help"], root.info_name)
