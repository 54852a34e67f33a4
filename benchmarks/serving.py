"""Measures `puna serve` on loopback: what HTTP costs, eight clients beside Ollama, and many connections at once."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import click

import puna
from puna.system import usable_cores

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_COUNT = click.IntRange(min=1)
_HOST = "127.0.0.1"
_TIMEOUT = 300
_REPLY_TOKENS = 128
_START_SECONDS = 20
OLLAMA_SETTINGS = {"OLLAMA_NO_CLOUD": "1"}
_TOPICS = ("rivers", "bread", "glass", "ships", "maps", "clocks", "paper", "trains")


@click.group()
def serving():
    """The sides take turns in short runs, and the median of the pairs' ratios counts. Keep the machine idle."""


def _messages(number):
    """About 32 tokens with SmolLM2's template. They differ from their first word, so that little is cached."""
    question = f"Write a long essay on the history of {_TOPICS[number % len(_TOPICS)]}."
    return [{"role": "system", "content": f"{number}. Be thorough."}, {"role": "user", "content": question}]


def _connect(port):
    return closing(http.client.HTTPConnection(_HOST, port, timeout=_TIMEOUT))


def _post(connection, path, body):
    """The status and the lines of the response, read as they come."""
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, data, {"Content-Type": "application/json"})
    response = connection.getresponse()
    lines = [line.removeprefix(b"data: ").strip() for line in response]
    response.close()
    return response.status, [json.loads(line) for line in lines if line not in (b"", b"[DONE]")]


def last_line(port, path, body=None):
    with _connect(port) as connection:
        status, lines = _post(connection, path, body)
    if status != 200 or "error" in lines[-1]:
        raise click.ClickException(f"{path} answered {status}: {lines[-1]}")
    return lines[-1]


def _version(port):
    return last_line(port, "/api/version")["version"]


@contextmanager
def running_server(command, **environment):
    """Yields the port and the environment. Both servers take their address from OLLAMA_HOST."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | environment | {"OLLAMA_HOST": f"{_HOST}:{port}"}
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(ConnectionError):
                    _version(port)
                    break
                time.sleep(0.01)
            else:
                log.seek(0)
                raise click.ClickException(f"the server did not start:\n{log.read().decode(errors='replace')}")
            yield port, environment
        finally:
            process.terminate()


def _puna(file, *flags):
    return running_server([sys.executable, "-m", "puna", "serve", file, *flags])


@contextmanager
def _ollama(program, file):
    """With a private home, and no calls to ollama.com. The model is named `model`."""
    with tempfile.TemporaryDirectory() as home:
        settings = OLLAMA_SETTINGS | {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_NUM_PARALLEL": "8"}
        with running_server([program, "serve"], **settings) as (port, environment):
            Path(home, "Modelfile").write_text(f"FROM {file}\n")
            subprocess.run([program, "create", "model"], cwd=home, env=environment, check=True, capture_output=True)
            yield port


def _seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


@serving.command()
@click.argument("file", type=_FILE)
@click.option("--runs", type=_COUNT, default=15, show_default=True)
def overhead(file, runs):
    """The time of one chat reply of 128 tokens over HTTP, against the same call in Python."""
    options = {"max_tokens": _REPLY_TOKENS, "ignore_eos": True, "seed": 1}
    with _puna(file) as (port, _), puna.load(file) as model:

        def over_http(number, stream):
            last_line(port, "/v1/chat/completions", {"messages": _messages(number), "stream": stream, **options})

        def in_python(number, stream):
            reply = model.chat(_messages(number), stream=stream, **options)
            return list(reply) if stream else reply

        over_http(0, False), in_python(0, False)
        for stream in (False, True):
            pairs = []
            for run in range(runs):
                order = (over_http, in_python) if run % 2 else (in_python, over_http)
                seconds = {side: _seconds(side, 1 + run + runs * stream, stream) for side in order}
                pairs.append((seconds[over_http], seconds[in_python]))
            http_ms, python_ms = (1000 * median(side) for side in zip(*pairs))
            cost = median(first / second for first, second in pairs) - 1
            kind = "streamed" if stream else "whole"
            click.echo(f"{kind}: Python {python_ms:.0f} ms, HTTP {http_ms:.0f} ms, cost {cost:+.1%} (at most 5%)")


def _crowd(port, name, run, tokens):
    """Eight streams at once: the tokens written a second, and the mean tokens in and out."""
    options = {"num_predict": tokens, "num_ctx": 512, "num_thread": usable_cores(), "seed": 1}
    options |= {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1}

    def client(i):
        return last_line(port, "/api/chat", {"model": name, "messages": _messages(8 * run + i), "options": options})

    start = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        ends = list(pool.map(client, range(8 if run else 1)))
    read, written = (sum(end[count] for end in ends) for count in ("prompt_eval_count", "eval_count"))
    return written / (time.perf_counter() - start), read / len(ends), written / len(ends)


@serving.command()
@click.argument("file", type=_FILE)
@click.option("--ollama", "program", default="ollama", help="Ollama's program.")
@click.option("--runs", type=_COUNT, default=3, show_default=True)
def clients(file, program, runs):
    """The total tokens a second of 8 chat clients, against Ollama with 8 parallel slots."""
    with _puna(file) as (ours, _), _ollama(program, file) as theirs:
        sides = {"puna": (ours, file), f"Ollama {_version(theirs)}": (theirs, "model")}
        for side in sides.values():
            _crowd(*side, 0, 2)  # loads the model
        ratios = []
        for run in range(1, runs + 1):
            figures = {label: _crowd(*side, run, _REPLY_TOKENS) for label, side in sides.items()}
            for label, (speed, read, written) in figures.items():
                click.echo(f"{label}: {speed:.1f} tokens a second ({read:.0f} in, {written:.0f} out)")
            (fast, *_), (slow, *_) = figures.values()
            ratios.append(fast / slow)
        click.echo(f"ratio {median(ratios):.2f}x (at least 2.5x)")


@serving.command()
@click.argument("file", type=_FILE)
@click.option("--count", type=click.IntRange(1, 1000), default=512, show_default=True)
@click.option("--max-requests", type=_COUNT, help="The server's limit, to see refusals.")
def connections(file, count, max_requests):
    """Opens all the connections, then asks on each for 4 tokens, every other one streamed."""
    together = threading.Barrier(count, timeout=_TIMEOUT)

    def client(number):
        body = {"prompt": f"{number},", "max_tokens": 4, "ignore_eos": True, "stream": number % 2 == 0}
        with _connect(port) as connection:
            connection.connect()
            together.wait()
            try:
                status, lines = _post(connection, "/v1/completions", body)
            except (OSError, ValueError, http.client.HTTPException) as error:
                return f"broken ({type(error).__name__})"
        if status == 200 and "choices" in lines[-1] and lines[-1]["choices"][0]["finish_reason"] == "length":
            return "answered"
        return "refused cleanly" if status == 503 and lines[-1]["error"]["message"] else f"wrong ({status})"

    with _puna(file, *(["--max-requests", str(max_requests)] if max_requests else [])) as (port, _):
        start = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            outcomes = Counter(pool.map(client, range(count)))
        click.echo(f"{dict(outcomes)} in {time.perf_counter() - start:.1f} s, loading included")


if __name__ == "__main__":
    serving()
