import click

from puna.cli.commands.list import list

ls = click.Command("ls", callback=list.callback, params=list.params, help=list.help, hidden=True)
