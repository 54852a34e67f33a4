"""The server for an agent: the user's own if it is running, and otherwise one that lasts as long as the agent."""

import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from puna import store
from puna.cli import client
from puna.cli.launching.agents import Endpoint
from puna.cli.progress import progress_bar
from puna.cli.terminal import note
from puna.errors import ModelNotFoundError, PunaError

_GREETING_SECONDS = 2
_LISTENING = re.compile(r"listening on (\S+)\n")


@contextmanager
def serving(model: str, context: int | None, folder: Path) -> Iterator[Endpoint]:
    """Yield an endpoint that serves the model. The model is loaded first, since only then is its real context known."""
    key = client.api_key() or "none"  # agents will not start without one
    running = client.server_url() if context is None and _is_puna(client.server_url(), key) else None
    endpoint = _offered(running, key, model) if running else None
    if not endpoint:
        with progress_bar("Preparing the model") as progress:
            store.resolve(model, progress)
        endpoint = _offered(running, key, model) if running else None
    if endpoint:
        note(f"Using the server at {endpoint.url}.")
        yield endpoint
    else:
        key = secrets.token_urlsafe()
        with _own_server(model, context, key, folder / "server.log") as url:
            yield _endpoint(url, key, model)


def _get(url: str, path: str, key: str, timeout: float | None = None, **query: str) -> httpx2.Response:
    with client.connect(url, key, timeout) as http:
        return http.get(path, params=query)


def _is_puna(url: str, key: str) -> bool:
    """Whether the server at this URL is puna, and not Ollama, which has the same default port."""
    with suppress(httpx2.HTTPError, ValueError, TypeError):
        return "puna" in _get(url, "/api/version", key, _GREETING_SECONDS).json()
    return False


def _offered(url: str, key: str, model: str) -> Endpoint | None:
    with suppress(ModelNotFoundError):
        return _endpoint(url, key, model)
    return None


def _endpoint(url: str, key: str, model: str) -> Endpoint:
    try:
        response = _get(url, "/props", key, model=model)
        answer = response.json()
        if response.is_error:
            raise (ModelNotFoundError if response.status_code == 404 else PunaError)(answer["error"]["message"])
        return Endpoint(url, key, model, answer["default_generation_settings"]["n_ctx"], answer["modalities"]["vision"])
    except (httpx2.HTTPError, ValueError, LookupError) as error:
        raise PunaError(f"the server at {url} did not load the model: {error}") from error


@contextmanager
def _own_server(model: str, context: int | None, key: str, log: Path) -> Iterator[str]:
    """Start a server that keeps the model and its prefix cache loaded.

    It logs to a file, as the agent has the terminal.
    """
    flags = ["--host", "127.0.0.1", "--port", "0", "--keep-alive", "-1", "--drain", "1"]
    flags += ["--context", str(context)] if context else []
    command = [sys.executable, "-P", "-m", "puna.cli.launching.attached_server", *flags, "--", model]
    environment = {name: value for name, value in os.environ.items() if name != "PUNA_ADMIN_KEY"}
    environment["PUNA_API_KEY"] = key
    with (
        log.open("wb") as output,
        # Leaving the block closes its input, which ends it. Ctrl-C is for the agent, so it has its own process group.
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        ) as server,
    ):
        while not (listening := _LISTENING.search(log.read_text(errors="replace"))):
            if server.poll() is not None:
                cause = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
                raise PunaError(f"the server did not start: {cause}")
            time.sleep(0.02)
        yield listening[1]
