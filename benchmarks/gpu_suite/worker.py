"""Runs the parts that its standard input names, one to a line."""

import json
import sys
import traceback

from gpu_suite.runner import RECORD, Setup, function_named


def _send(kind, content):
    sys.stdout.write(f"{RECORD}{json.dumps([kind, content])}\n")


def _run(function, setup, arguments):
    verdict = "passed"
    for row in function_named(function)(Setup(**setup), *arguments):
        _send("row", row)
        verdict = "wrong" if row.get("right") is False else verdict
    return verdict


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            _send("outcome", {"verdict": _run(*json.loads(line))})
        except Exception:
            _send("outcome", {"verdict": "failed", "error": traceback.format_exc()})
