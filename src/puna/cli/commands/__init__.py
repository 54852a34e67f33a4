"""The subcommands. `puna --help` imports them all, so they import slow libraries only inside functions."""
