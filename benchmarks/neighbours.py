"""What each hostile request does to a neighbour's stream, to a newcomer, and to the server's memory."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path

import click
import hostile
import httpx
import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.serving import serving

LONGEST_GAP = 0.5
LONGEST_WAIT = 2
_CONTEXT = 8192
_PATIENCE = 60
_numbers = count()


def _token_times(client, path, body):
    """When each event of a stream arrives."""
    with client.stream("POST", path, json=body | {"stream": True}) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                if "error" in json.loads(line.removeprefix("data: ")):
                    raise click.ClickException(f"a bystander's stream failed: {line}")
                yield time.perf_counter()


def _worst_gap(client, model, streaming, stop):
    """A stream that ends is followed by another, whose first token counts too."""
    body = {"model": model, "prompt": "Once", "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    times = []
    while True:
        for now in _token_times(client, "/v1/completions", body):
            times.append(now)
            streaming.set()
            if stop.is_set():
                return max((later - earlier for earlier, later in pairwise(times)), default=0)


def _first_token(client, model, embeds):
    text = f"Question {next(_numbers)}: why is the sky blue?"
    began = time.perf_counter()
    if embeds:
        client.post("/v1/embeddings", json={"model": model, "input": text}).raise_for_status()
        return time.perf_counter() - began
    # A chat's first event may come before any token, so this waits for the last event of a reply of one token.
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    return max(_token_times(client, "/v1/chat/completions", body)) - began


def _worst_wait(client, model, embeds, stop):
    waits = [_first_token(client, model, embeds)]
    while not stop.wait(0.3):
        waits.append(_first_token(client, model, embeds))
    return max(waits)


def _memory(server):
    """In MiB. Pages that the processes share count once where the system tells that, and otherwise not at all."""
    total = 0
    for process in [server.process, *server.process.children(recursive=True)]:
        with suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total >> 20


def _measure(server, client, case, chat, embeds, seconds):
    """The statuses of the case's requests, the worst gap, the worst wait and the peak of memory."""
    _first_token(client, case.model, embeds)  # loads the model
    if case.before:
        client.post("/v1/completions", json=case.before | {"model": case.model}, timeout=None).raise_for_status()
    attempt = hostile.Attempt(httpx.URL(server.url).port, case)
    streaming = threading.Event()
    stop = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            gap = pool.submit(_worst_gap, client, chat if embeds else case.model, streaming, stop)
            streaming.wait(_PATIENCE)
            with attempt:
                wait = pool.submit(_worst_wait, client, case.model, embeds, stop)
                end = time.perf_counter() + seconds
                sizes = [_memory(server)]
                while time.perf_counter() < end and not attempt.done:
                    time.sleep(0.2)
                    sizes.append(_memory(server))
            time.sleep(0.5)  # what was abandoned must not go on disturbing them
        finally:
            stop.set()
    return sorted(set(attempt.statuses)), gap.result(), wait.result(), max(sizes)


def _cell(value, most, digits):
    return f"**{value:.{digits}f}**" if value > most else f"{value:.{digits}f}"


@click.command()
@click.option("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct:q8_0", show_default=True)
@click.option("--vision", default="HuggingFaceTB/SmolVLM-256M-Instruct:q8_0", show_default=True)
@click.option("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", show_default=True)
@click.option("--memory", type=click.IntRange(1), default=2000, show_default=True, help="The server's, in MiB.")
@click.option("--threads", type=click.IntRange(1), help="The server's.")
@click.option("--seconds", type=float, default=5, show_default=True, help="After which a request is abandoned.")
@click.option("--only", default="", help="Run only the cases whose names have this text.")
def neighbours(chat, vision, embedder, memory, threads, seconds, only):
    """Prints a Markdown table, with each miss in bold. The exit status is 1 if there is one."""
    flags = [
        "--memory",
        memory << 20,
        "--context",
        _CONTEXT,
        "--device",
        "cpu",
        *(["--threads", threads] * bool(threads)),
    ]
    missed = False
    with (
        serving(chat, vision, embedder, *flags) as server,
        httpx.Client(base_url=server.url, timeout=_PATIENCE, trust_env=False) as client,
    ):
        click.echo(
            f"| Request | Status | A stream's worst gap, s | A newcomer's first token, s | Peak MiB, of {memory} |"
        )
        click.echo("|---|---|---|---|---|")
        for case in hostile.cases(chat, vision, embedder, _CONTEXT):
            if only not in case.name:
                continue
            statuses, gap, wait, peak = _measure(server, client, case, chat, case.model == embedder, seconds)
            cells = [", ".join(f"**{x}**" if x >= 500 and x != 503 else str(x) for x in statuses) or "Abandoned"]
            cells += [_cell(gap, LONGEST_GAP, 2), _cell(wait, LONGEST_WAIT, 2), _cell(peak, memory, 0)]
            missed |= any("**" in cell for cell in cells)
            click.echo(f"| {' | '.join([case.name, *cells])} |")
        hostile.remove_saved_slot()
    sys.exit(missed)


if __name__ == "__main__":
    neighbours()
