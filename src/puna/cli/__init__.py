"""The `puna` command. Each module of `commands` is a subcommand, and defines a function of its own name."""

import atexit
import gc
import logging
import os
import pkgutil
import signal
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

import puna
from puna.cli import commands
from puna.cli.terminal import Notes, one_line

_CLOSED = "the output was closed"
_ALIASES = {"ls": "list", "start": "serve"}  # as in Ollama


class _Failure(click.ClickException):
    def __init__(self, message: object, status: int = 1) -> None:
        super().__init__(one_line(message))
        self.exit_code = status  # type: ignore[misc]


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise _Terminated


class _LazyCommands(click.Group):
    """Imports only the subcommand that is asked for, and turns every expected failure into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (command := _ALIASES.get(cmd_name, cmd_name)) not in self.list_commands(ctx):
            return None
        return getattr(import_module(f"{commands.__name__}.{command}"), command)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not self.get_command(ctx, args[0]) and not ctx.resilient_parsing:
            from difflib import get_close_matches

            if close := get_close_matches(args[0].lower(), self.list_commands(ctx), n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if sys.stdout is None:
            raise _Failure(_CLOSED, 141)
        usual = signal.signal(signal.SIGTERM, _terminate)  # so that what is half-written is removed
        try:
            return super().invoke(ctx)
        except _Terminated:
            signal.raise_signal(signal.SIGTERM)
        except puna.PunaError as error:
            raise _Failure(error) from error
        except KeyboardInterrupt as error:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C need not wait for the cleanup
            raise _Failure("interrupted", 130) from error
        except MemoryError as error:
            raise _Failure("out of memory; close other programs or use a smaller model") from error
        except OSError as error:
            # Python flushes the output once more at exit, which would fail again if that is what failed.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                raise _Failure(_CLOSED, 141) from error
            raise _Failure(error) from error
        finally:
            signal.signal(signal.SIGTERM, usual)


def _start_and_end_quickly() -> None:
    """Speed up startup and exit. These settings affect the whole process, so only the CLI makes them."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or NumPy's threads spin for a while once it is imported
    atexit.register(gc.freeze)


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(puna.__version__, "--version", "-v", message="puna %(version)s")
def main() -> None:
    """Run language models on this machine.

    A MODEL is a GGUF file, a Hugging Face folder, or a Hugging Face or Ollama name: [owner/]model[:tag]. To begin:

    \b
      puna run HuggingFaceTB/SmolLM2-360M-Instruct:q8_0
    """
    _start_and_end_quickly()
    log = logging.getLogger("puna")
    log.setLevel(logging.INFO)
    log.addHandler(Notes())
