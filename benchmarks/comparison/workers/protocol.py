"""How a job is done and timed. Workers run in their peers' environments, so this needs only the standard library.

A worker reads `{"method": NAME, "arguments": {...}}` from each line of its input, and writes a line with the result.
"""

import json
import sys
import time


class Unsupported(Exception):
    """The engine cannot do this job."""


def timed(jobs, method, arguments):
    """The result of that method of `jobs`, with the `seconds` that it took unless it measures its own."""
    if not hasattr(jobs, method):
        raise Unsupported
    start = time.perf_counter()
    result = getattr(jobs, method)(**arguments)
    return {"seconds": time.perf_counter() - start} | (result or {})


def serve(jobs):
    """`jobs` is a module or any other object. The answer to a job that it cannot do is null."""
    for line in sys.stdin:
        try:
            result = timed(jobs, **json.loads(line))
        except Unsupported:
            result = None
        print(json.dumps(result), flush=True)
