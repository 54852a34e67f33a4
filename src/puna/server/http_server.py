"""Checks the server's settings, opens its socket and runs the application with uvicorn."""

import asyncio
import errno
import ipaddress
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import uvicorn

from puna import store
from puna.errors import RequestError, ResourceError
from puna.server.app import application
from puna.server.catalog import Catalog
from puna.server.errors import log
from puna.server.guards import Guards
from puna.server.messages import Json
from puna.server.pool.model_pool import ModelPool
from puna.server.request_context import Server

_FOR_THE_FIRST = ("draft", "adapters", "chat_template", "projector", "cluster", "replicas", "stages")
_BACKLOG = 2048
_STALLED_SECONDS = 300
_OPEN_FILES = 10240  # the most that macOS allows


def serve(
    names: Sequence[str],
    *,
    alias: str | None,
    host: str,
    port: int,
    guards: Guards,
    settings: Json,
    keep_alive: float,
    max_requests: int,
    drain: int,
) -> None:
    """Returns after SIGTERM, once the requests in hand have finished or `drain` seconds have passed."""
    family, address = _resolve(host, port)
    if not ipaddress.ip_address(address[0]).is_loopback:
        if not guards.api_keys:
            raise RequestError(f"other machines can reach {host}, so it needs a key; set PUNA_API_KEY or --api-key")
        guards = replace(guards, hosts=guards.hosts or ["*"])  # its names are not known, and the key guards it
    if guards.admin_key and guards.admin_key.strip() in map(str.strip, guards.api_keys):
        raise RequestError("the API key and the admin key are the same; give each its own")
    if alias is not None and (not alias or not names or alias in names[1:]):
        raise RequestError("--alias renames the first MODEL; give one, and a name that no other has")
    _allow_many_connections()
    with _listen(family, address) as listener:
        server = Server(Catalog(names, alias), _pool(names, alias, settings, keep_alive), guards, max_requests)
        config = uvicorn.Config(
            application(server),
            http="h11",
            ws="none",
            log_level="warning",
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they are the ones to close it
            timeout_graceful_shutdown=drain,
        )
        running = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, running.handle_exit)  # uvicorn raises it again when it has drained
        name, port = listener.getsockname()[:2]
        log.info("listening on http://%s:%d", f"[{name}]" if family == socket.AF_INET6 else name, port)
        asyncio.run(_run(running, listener, server.pool))


async def _run(running: uvicorn.Server, listener: socket.socket, pool: ModelPool) -> None:
    pool.prewarm()
    await running.serve([listener])


def _pool(names: Sequence[str], alias: str | None, settings: Json, keep_alive: float) -> ModelPool:
    shared = dict(settings)
    own: Json = {name: shared.pop(name) for name in _FOR_THE_FIRST if name in shared}
    if own and not names:
        raise RequestError(f"--{next(iter(own)).replace('_', '-')} is for the first MODEL; name one")
    if "draft" in own:
        own["draft"] = str(store.locate(own["draft"]))  # now, since a request must never start a download
    if "adapters" in own:  # a PEFT folder may need its base model's config.json
        from puna.api.adapters import located

        own["adapters"] = list(map(asdict, located(own["adapters"], names[0])))
    return ModelPool(shared, {alias or first: own for first in names[:1]}, keep_alive)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """IPv4 comes first, since that is where clients look for localhost."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise RequestError(f"cannot find the address of {host!r}: {error}") from error
    return family, (str(address[0]), port)


def _listen(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        other = "stop Ollama or whatever else listens there, or " * (error.errno == errno.EADDRINUSE)
        raise ResourceError(f"cannot listen: {error.strerror}; {other}choose another --port or --host") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and tokens are not held
    if sys.platform == "linux":  # a client that reads nothing would keep its connection, and its answer, for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _STALLED_SECONDS)
    return listener


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # the hard limit is lower
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _OPEN_FILES), hard))
