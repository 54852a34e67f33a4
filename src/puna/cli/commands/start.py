from copy import copy

from puna.cli.commands.serve import serve

start = copy(serve)
start.name, start.hidden = "start", True
