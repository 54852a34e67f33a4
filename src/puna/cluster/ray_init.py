"""Joining a Ray cluster. A process joins one, once, and this comes before it imports any module that uses Ray."""

import logging
import os
import socket
import threading
from importlib.util import find_spec
from urllib.parse import urlsplit

from puna.cluster import local
from puna.errors import RequestError, ResourceError, UnsupportedError

_SECONDS_TO_CONNECT = 5

_lock = threading.Lock()
_joined: str | None = None


def join(cluster: str) -> None:
    """`cluster` is the head's HOST:PORT, "local" for a new private one, or "auto" for the one that Ray finds."""
    global _joined
    if not find_spec("ray"):
        raise UnsupportedError("a cluster needs Ray; install puna with its extra, as in pip install '.[cluster]'")
    with _lock:
        if _joined is None:
            _connect(local.start() if cluster == "local" else cluster)
            _joined = cluster
        elif cluster not in (_joined, "auto"):
            raise RequestError(f"this process has joined the cluster {_joined}, and cannot join {cluster} too")


def _connect(address: str) -> None:
    if address != "auto":
        _knock(address)
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or else a call after Ray has shut down would start a new cluster
    import ray

    if ray.is_initialized():
        if address not in ("auto", ray.get_runtime_context().gcs_address):
            raise RequestError("this process has already joined another Ray cluster; use cluster='auto'")
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError as error:
        raise ResourceError(f"the cluster {address} needs its token; set RAY_AUTH_TOKEN to that of its head") from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ResourceError(f"cannot join the Ray cluster {address}: {' '.join(str(error).split())}") from error


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()
    except ValueError as error:
        raise RequestError(f"a cluster is local, auto or its head's HOST:PORT, not {address!r}") from error
    except OSError as error:
        raise ResourceError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error
