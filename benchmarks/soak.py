"""Mixed load on `puna serve` for a long time. Every answer must equal its solo run, and nothing may grow."""

import http.client
import json
import random
import re
import socket
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median

import click
import hostile
import psutil
from traffic import Traffic

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.serving import serving

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_CONTEXT = 1024
_FLAGS = ("--threads", 1, "--context", _CONTEXT, "--keep-alive", "15s", "--device", "cpu")
_MEMORY = 1000 << 20  # holds the server, the two lasting models and any one of the others, but not all
_CLIENTS = 8
_PATIENCE = 900
# Ids, times, counts of cached tokens, and what every frame repeats.
_VARYING = re.compile(
    r"(^|_)id(_|$)|created|_at$|duration|_ms$|per_second|cache|^prompt_n$|^input_tokens$|draft"
    r"|^(model|object|type|role|done|stop|sequence_number|(output_|content_)?index)$"
)
_RUNNING_COUNTS = "tokens_predicted", "tokens_evaluated"


@dataclass(frozen=True)
class Exchange:
    path: str
    body: bytes
    status: int
    answer: dict


def _send(port, path, body, window=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)
    connection.connect()
    if window:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    return connection


def _leaves(value, key=None):
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _leaves(item, name)
    elif value is not None and not _VARYING.search(key):
        yield key, value


def _receive(connection):
    """The status, and the values of each field joined, since a stream may be cut into frames anywhere."""
    fields = defaultdict(str)
    with closing(connection):
        response = connection.getresponse()
        for line in response:
            if (data := line.removeprefix(b"data: ")).startswith((b"{", b"[{")):
                for key, value in _leaves(json.loads(data)):
                    fields[key] = str(value) if key in _RUNNING_COUNTS else fields[key] + str(value)
    return response.status, dict(fields)


def _port(server):
    return int(server.url.rpartition(":")[2])


def _solo_runs(server, traffic, count):
    """For each model, conversations whose requests were answered one at a time."""

    def ask(path, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        status, answer = _receive(_send(_port(server), path, data))
        if status >= 500 or (status == 200) == (conversation == traffic.mistake):
            raise click.ClickException(f"alone, {path} answered {status}: {answer}")
        exchanges.append(Exchange(path, data, status, answer))
        return answer

    runs = defaultdict(list)
    for model in traffic.models:
        for _ in range(count):
            exchanges = []
            conversation = traffic.choose(model)
            conversation(model, ask)
            runs[model].append(exchanges)
    return runs


class Clients:
    """They repeat the solo runs, and some of them misbehave."""

    def __init__(self, server, runs):
        self._port = _port(server)
        self._runs = runs
        self.outcomes = Counter()
        self._lock = threading.Lock()

    def crowd(self, models, rng):
        """A conversation for each of the models named, eight at a time."""
        stalled = []
        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(lambda model: self._converse(model, random.Random(rng.random()), stalled), models))
        for exchange, connection in stalled:
            self._compare(exchange, connection, "equal after a stall")

    @contextmanager
    def beside(self, case):
        """A hostile request runs meanwhile, and is abandoned if it has not ended by then."""
        if case.before:
            _receive(_send(self._port, "/v1/completions", json.dumps(case.before | {"model": case.model}).encode()))
        with hostile.Attempt(self._port, case) as attempt:
            yield
        failed = [status for status in attempt.statuses if status >= 500 and status != 503]
        if failed:
            click.echo(f"{case.name} answered {failed}")
        self._count("WRONG" if failed else "hostile")

    def _converse(self, model, rng, stalled):
        for exchange in rng.choice(self._runs[model]):
            if (draw := rng.random()) < 0.15:
                self._leave(exchange, rng)
            if draw > 0.95:
                stalled.append((exchange, _send(self._port, exchange.path, exchange.body, window=1)))
            else:
                outcome = "equal" if exchange.status == 200 else "refused alike"
                self._compare(exchange, _send(self._port, exchange.path, exchange.body), outcome)

    def _leave(self, exchange, rng):
        """While sending, while waiting, or after a few lines."""
        if rng.random() < 0.2:
            with socket.create_connection(("127.0.0.1", self._port)) as raw:
                head = (
                    f"POST {exchange.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(exchange.body)}\r\n\r\n"
                )
                whole = head.encode() + exchange.body
                raw.sendall(whole[: rng.randrange(len(whole))])
        else:
            with closing(_send(self._port, exchange.path, exchange.body)) as connection:
                if rng.random() < 0.5:
                    time.sleep(rng.expovariate(20))
                else:
                    with connection.getresponse() as response:
                        response.readlines(rng.randrange(1, 1000))
        self._count("left")

    def _compare(self, exchange, connection, outcome):
        status, answer = _receive(connection)
        if (status, answer) != (exchange.status, exchange.answer):
            outcome = "WRONG"
            keys = [key for key in answer | exchange.answer if answer.get(key) != exchange.answer.get(key)]
            pairs = {key: (answer.get(key, "")[:200], exchange.answer.get(key, "")[:200]) for key in keys}
            click.echo(f"{exchange.path} {exchange.body[:2000]} answered {status}; with its solo run: {pairs}")
        self._count(outcome)

    def _count(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1


class Stopwatch(threading.Thread):
    """It leaves out the time for which this process was suspended."""

    seconds = 0

    def run(self):
        while True:
            start = time.monotonic()
            time.sleep(0.2)
            self.seconds += min(1, time.monotonic() - start)


def _tree(process):
    return [process, *process.children(recursive=True)]


def _usage(processes):
    usage = Counter()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            usage.update(MiB=process.memory_info().rss / 2**20, threads=process.num_threads())
            usage.update(files=process.num_fds(), processes=1)
    return usage


def _processor_seconds():
    seconds = 0
    for process in _tree(psutil.Process()):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # with those of children that have ended
    return seconds


def _report(samples):
    """The median of each tenth of the run."""
    tenths = [samples[len(samples) * i // 10 : len(samples) * (i + 1) // 10] for i in range(10)]
    for part, usage in samples[0].items():
        for measure in usage:
            medians = [median(sample[part][measure] for sample in tenth) for tenth in tenths if tenth]
            most = max(sample[part][measure] for sample in samples)
            click.echo(f"{part + ', ' + measure:24}{''.join(f'{x:6.0f}' for x in medians)}   at most {most:.0f}")


def _keep(server, model):
    """Loads it for good, makes it the last to give way to another, and returns its process."""
    server.http.post("/api/generate", {"model": model, "keep_alive": -1, "stream": False})
    return next(each for each in server.engines() if _has_open(each, model))


def _has_open(process, path):
    with suppress(psutil.NoSuchProcess):
        return any(mapped.path == path for mapped in process.memory_maps())


def _load(server, clients, traffic, seconds, share, hostile_every):
    """Rounds of the lasting models and one other. Gives a sample of what is in use after each."""
    rng = random.Random(1)
    samples = []
    engines = {label: _keep(server, model) for label, model in traffic.lasting.items()}
    (clock := Stopwatch(daemon=True)).start()
    start = _processor_seconds()
    passing = [model for model in traffic.models if model not in traffic.lasting.values()]
    cases = cycle(hostile.cases(traffic.lasting["chat"], traffic.vision, traffic.embedder, _CONTEXT))
    while clock.seconds < seconds:
        if len(samples) % 3 == 0:
            guest = rng.choice(passing)
        models = [traffic.lasting["chat"]] * 3 + [traffic.lasting["hybrid"]] * 12 + [guest] * 8
        case = next(cases) if hostile_every and len(samples) % hostile_every == 0 else None
        with clients.beside(case) if case else nullcontext():
            clients.crowd(rng.sample(models, len(models)), rng)
        earlier = engines
        engines = {label: _keep(server, model) for label, model in traffic.lasting.items()}
        if "the process of" in server.log.read_text():
            raise click.ClickException("a model's process has died or hung")
        if engines != earlier:
            if not case:
                raise click.ClickException("a model that should have lasted was unloaded")
            clients.outcomes[f"a lasting model made way for: {case.name}"] += 1
        parts = {"server": [server.process], **{label: _tree(engine) for label, engine in engines.items()}}
        samples.append({label: _usage(part) for label, part in (parts | {"all": _tree(server.process)}).items()})
        if len(samples) % 30 == 0:
            sizes = {label: list(map(round, usage.values())) for label, usage in samples[-1].items()}
            click.echo(f"{clock.seconds:.0f} s: {dict(clients.outcomes)}; MiB, threads, files, processes: {sizes}")
        time.sleep(max(0, (_processor_seconds() - start) / share - clock.seconds))
    return samples


@click.command()
@click.argument("chat", type=_FILE)
@click.argument("embedder", type=_FILE)
@click.argument("reranker", type=_FILE)
@click.option("--minutes", type=float, default=30, show_default=True)
@click.option("--cores", type=float, default=0.5, show_default=True, help="The most to use on average.")
@click.option("--conversations", type=click.IntRange(1), default=60, show_default=True, help="For each model.")
@click.option(
    "--hostile-every",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    help="One round in so many runs beside a hostile request. 0 sends none.",
)
def soak(chat, embedder, reranker, minutes, cores, conversations, hostile_every):
    """Serves SmolLM2 135M, two MiniLM models, and tiny random hybrid, windowed and vision models."""
    from support.tiny import long
    from support.vision_models import vision_model

    tiny = [str(model.gguf) for model in (long("qwen3next"), long("gemma2"), vision_model("smolvlm"))]
    traffic = Traffic(chat, embedder, reranker, *tiny)
    with serving(*traffic.models, *_FLAGS, "--no-speculate") as server:
        runs = _solo_runs(server, traffic, conversations)
    with serving(*traffic.models, *_FLAGS, "--memory", _MEMORY) as server:
        clients = Clients(server, runs)
        samples = _load(server, clients, traffic, 60 * minutes, cores, hostile_every)
        hostile.remove_saved_slot()
        swaps = server.log.read_text().count("unloaded ")
        _report(samples)
        click.echo(f"{dict(clients.outcomes)}; {swaps} models were unloaded")
    sys.exit(bool(clients.outcomes["WRONG"]))


if __name__ == "__main__":
    soak()
