"""`puna serve` for as long as its standard input is open, so that it ends even if its parent is killed."""

import os
import signal
import sys
import threading

from puna.cli import main


def _stop_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    main(["serve", *sys.argv[1:]])
