"""The `puna` command, run as a user runs it."""

import subprocess
import sys

from click.testing import CliRunner

from puna.cli import main

COMMAND = [sys.executable, "-m", "puna"]


def puna_command(*arguments, input=b"", status=0):
    """Its output and its error output, which never holds a traceback."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], input=input, capture_output=True, timeout=120)
    out = result.stdout.decode()
    err = result.stderr.decode()
    assert result.returncode == status and "Traceback" not in err, err
    return out, err


def refusal(*arguments, input=b""):
    """The one line that an expected failure gives."""
    out, err = puna_command(*arguments, input=input, status=1)
    assert out == "" and err.startswith("Error: ") and err.count("\n") == 1, err
    return err


def puna_here(*arguments, status=0):
    """The command in this process, which is quicker. Its output, or its error output if it is to fail."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout
