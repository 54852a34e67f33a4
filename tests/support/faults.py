"""Runs a function in a forked process, in which something goes wrong at a chosen point."""

import errno
import os
import resource
import signal
import sys
import traceback
from itertools import count

import puna

DONE = 0
REFUSED = 3
KILLED = -signal.SIGKILL
_CHANGES = {"os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "os.truncate"}


def start(*calls):
    """A process that makes these calls. It ends with DONE, with REFUSED after a PunaError, or else with a traceback."""
    if process := os.fork():
        return process
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(300)  # only so that a hang ends
        for call in calls:
            call()
        status = DONE
    except puna.PunaError:
        status = REFUSED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def outcome(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def forked(*calls):
    return outcome(start(*calls))


def _before_changes(act):
    def hook(event, arguments):
        writes = event == "open" and isinstance(arguments[0], str | os.PathLike) and arguments[2] & os.O_CREAT
        if (writes or event in _CHANGES) and "pyc" not in str(arguments[0]):
            act()

    return lambda: sys.addaudithook(hook)


def killed_at(point):
    """With SIGKILL, once it has made so many changes to files and folders."""
    changes = count()
    return _before_changes(lambda: next(changes) == point and os.kill(os.getpid(), signal.SIGKILL))


def read_only():
    def refuse():
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    return _before_changes(refuse)


def full_at(size):
    """No file can grow past this size."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
