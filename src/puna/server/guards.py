"""Who may ask what: the checks on Host, Origin and keys."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from puna.server.errors import ForbiddenError, UnauthorizedError

# No web page can have these: they are the origins of installed programs.
_PROGRAM_ORIGINS = ("app://*", "file://*", "tauri://*", "vscode-file://*", "vscode-webview://*")
# What clients call this machine when they are told to reach all its addresses, and from inside a container.
_OWN_HOSTS = ("0.0.0.0", "host.docker.internal")


class Right(Enum):
    NONE = 0
    USE = 1
    MANAGE = 2


@dataclass(frozen=True, kw_only=True)
class Guards:
    """`hosts` and `origins` are patterns, in which * is any text."""

    api_keys: Sequence[str] = ()
    admin_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def check_place(self, headers: Headers) -> None:
        """A foreign page can have its own name resolve to this machine, and then only Host gives it away."""
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        name = _host_name(f"//{host}")
        if not _is_local(name) and not _matches(name, [*_OWN_HOSTS, *self.hosts]):
            raise ForbiddenError(f"the host {host[:100]!r} is foreign; start the server with --allow-host to allow it")
        if origin is not None and not self._allows(origin.lower(), host):
            raise ForbiddenError(
                f"the origin {origin[:100]!r} is foreign; start the server with --allow-origin to allow it"
            )

    def _allows(self, origin: str, host: str) -> bool:
        own = origin in (f"http://{host}", f"https://{host}")
        return own or _is_local(_host_name(origin)) or _matches(origin, [*_PROGRAM_ORIGINS, *self.origins])

    def check_right(self, headers: Headers, needed: Right) -> int:
        """Returns the number of the API key whose cache the request uses. The admin key alone uses the first's."""
        if needed is Right.NONE or not (self.api_keys or self.admin_key):
            return 0
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        manages = _holds(given, self.admin_key)
        held = [number for number, key in enumerate(self.api_keys) if _holds(given, key)]
        if self.api_keys and not (manages or held):
            raise UnauthorizedError("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
        if needed is Right.MANAGE and not manages:
            raise ForbiddenError("managing models needs the key that the server was given as --admin-key")
        return held[0] if held else 0


def listed_keys(text: str) -> list[str]:
    """Those of PUNA_API_KEY, which has commas between them.

    The whole text is a key too, the last, since puna's own commands send it as it is.
    """
    return [*filter(str.strip, text.split(",")), text] if "," in text else [text] * bool(text)


def _holds(given: list[str], key: str | None) -> bool:
    """Digests are compared, so that the time does not tell the key's length either."""
    if not key or key.isspace():
        return False
    wanted = hashlib.sha256(key.strip().encode()).digest()  # no header can end in white space
    return sum(hmac.compare_digest(hashlib.sha256(text.encode("latin-1")).digest(), wanted) for text in given) > 0


def _matches(text: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(text, pattern.lower().rstrip("/")) for pattern in patterns)


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
