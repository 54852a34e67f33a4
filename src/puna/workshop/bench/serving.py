"""Loads an OpenAI-compatible server with streamed chats, and reports its throughput and latency."""

import asyncio
import logging
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import httpx2
import msgspec
import numpy as np

from puna.errors import PunaError, RequestError
from puna.workshop.bench.rates import Line

log = logging.getLogger("puna")

MAX_STREAMS = 4096
PERCENTILES = (50, 90, 99)
# Each is one token in nearly every vocabulary.
_WORDS = ("time", "water", "house", "light", "road", "night", "city", "book", "king", "river", "door", "music", "fire")


class ServerError(PunaError):
    """A server refused a request or did not finish it."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


@dataclass
class _Reply:
    """Times are seconds since the request was sent."""

    arrivals: list[float] = field(default_factory=list)
    whole: float = 0
    usage: _Usage | None = None

    @property
    def tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else len(self.arrivals)


@dataclass(frozen=True)
class TargetServer:
    url: str
    model: str
    key: str | None
    timeout: float
    ignore_eos: bool

    async def ask(self, client: httpx2.AsyncClient, words: int, tokens: int) -> _Reply:
        text = " ".join(random.choices(_WORDS, k=words)) + "\n\nWrite a long story that uses these words."
        body = {"model": self.model, "messages": [{"role": "user", "content": text}], "max_tokens": tokens}
        options = {"stream": True, "stream_options": {"include_usage": True}}
        options |= {"ignore_eos": True} if self.ignore_eos else {}
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        url = self.url.rstrip("/") + "/chat/completions"
        start = time.perf_counter()
        try:
            async with (
                asyncio.timeout(self.timeout),
                client.stream("POST", url, json=body | options, headers=headers) as response,
            ):
                return await _read_stream(response, start)
        except TimeoutError as error:
            raise ServerError(f"a request took more than {self.timeout:g} seconds; raise the timeout") from error
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, msgspec.DecodeError) as error:
            raise ServerError(f"the request failed ({error or type(error).__name__}); check the URL and key") from error


async def _read_stream(response: httpx2.Response, start: float) -> _Reply:
    if response.status_code != 200:
        remedy = "; check the model's name, and that the URL ends in /v1" if response.status_code == 404 else ""
        raise ServerError(
            f"the server answered {response.status_code}: {await anext(response.aiter_text(300), '')}{remedy}"
        )
    reply = _Reply()
    finished = False
    async for line in response.aiter_lines():
        if not line.startswith("data:") or line[5:].strip() == "[DONE]":
            continue
        chunk = msgspec.json.decode(line[5:], type=_Chunk)
        if chunk.error:
            raise ServerError(f"the server reported an error: {str(chunk.error)[:300]}")
        if any(any(msgspec.structs.astuple(choice.delta)) for choice in chunk.choices):
            reply.arrivals.append(time.perf_counter() - start)
        finished |= any(choice.finish_reason for choice in chunk.choices)
        reply.usage = chunk.usage or reply.usage
    if not finished:
        raise ServerError("the answer is not a whole stream of chat completion events")
    reply.whole = time.perf_counter() - start
    return reply


async def _run_clients(
    server: TargetServer, streams: int, words: int, tokens: int, requests: int
) -> tuple[list[_Reply], list[ServerError], float]:
    """The replies and failures of some clients that each send one request after another, and the seconds it took."""
    replies = []
    failures = []

    async def converse(client: httpx2.AsyncClient) -> None:
        async with client:
            for _ in range(requests):
                try:
                    replies.append(await server.ask(client, words, tokens))
                except ServerError as error:
                    failures.append(error)

    # A client each, since one pool would queue requests. They share the certificates, which are slow to load.
    certificates = httpx2.create_ssl_context()
    clients = [httpx2.AsyncClient(verify=certificates, timeout=None, trust_env=False) for _ in range(streams)]
    start = time.perf_counter()
    await asyncio.gather(*map(converse, clients))
    return replies, failures, time.perf_counter() - start


def sweep(server: TargetServer, prompts: list[int], streams: list[int], tokens: int, requests: int) -> Iterator[Line]:
    if max(streams) > MAX_STREAMS:
        raise RequestError(f"at most {MAX_STREAMS} streams can run at once; ask for fewer")
    _, failures, _ = asyncio.run(_run_clients(server, streams=1, words=1, tokens=1, requests=1))  # loads the model
    if failures:
        raise failures[0]
    for words, count in product(prompts, streams):
        replies, failures, seconds = asyncio.run(_run_clients(server, count, words, tokens, requests))
        if failures:
            log.warning("%d of %d requests failed; the first: %s", len(failures), count * requests, failures[0])
        if not all(reply.usage for reply in replies):
            log.warning("the server reports no usage, so each event counts as one token")
        yield {"prompt": words, "streams": count, "failed": len(failures), **_figures(replies, seconds)}


def _figures(replies: list[_Reply], seconds: float) -> Line:
    read = [r.usage.prompt_tokens for r in replies if r.usage]
    written = [r.tokens for r in replies]
    line: Line = {
        "read": round(sum(read) / len(read), 1) if read else None,
        "written": round(sum(written) / len(written), 1) if written else None,
        "tokens/s": round(sum(written) / seconds, 2),
    }
    latencies: dict[str, list[float]] = {
        "first": [moment for reply in replies for moment in reply.arrivals[:1]],
        "gap": [gap for reply in replies for gap in np.diff(reply.arrivals)],
        "whole": [reply.whole for reply in replies],
    }
    for (name, times), p in product(latencies.items(), PERCENTILES):
        line[f"{name}_p{p}"] = round(1000 * float(np.percentile(times, p)), 1) if times else None
    return line
