"""Models' names and blobs' digests. Every path in the store is made from these, so they are strict."""

import os
import re
from contextlib import suppress
from typing import Annotated, NamedTuple

from msgspec import Meta

from puna.errors import RequestError

REGISTRY = "registry.ollama.ai"
HUB = "hf.co"
LIBRARY = "library"
LATEST = "latest"
PART = r"\w[\w.-]{0,95}"

_DIGEST = r"sha256[:-]([0-9a-fA-F]{64})"
_HOST = r"\w[\w-]{0,62}(?:(?:\.[\w-]{1,63}){1,8}(?::\d{1,5})?|:\d{1,5})|localhost"
_NAME = re.compile(rf"(?:(?:(?:https?://)?({_HOST})/)?({PART})/)?({PART})/?(?::({PART}))?", re.ASCII | re.IGNORECASE)
_TAGGED = re.compile(rf"(?P<base>.+):(?P<tag>{PART})", re.ASCII | re.DOTALL)
_ALIASES = {"ollama.com": REGISTRY, "huggingface.co": HUB}

Digest = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]


class Name(NamedTuple):
    host: str
    owner: str
    model: str
    tag: str

    @property
    def repository(self) -> str:
        return f"{self.owner}/{self.model}"

    @property
    def key(self) -> str:
        """Names that differ only in letter case are the same."""
        return "/".join(self).lower()

    def __str__(self) -> str:
        if self.host != REGISTRY:
            return f"{self.host}/{self.repository}:{self.tag}"
        return f"{self.model if self.owner.lower() == LIBRARY else self.repository}:{self.tag}"


def meanings(text: str) -> list[Name]:
    """What a name can stand for. A bare owner/model is on Ollama's registry or on Hugging Face."""
    if not (parts := _NAME.fullmatch(text)):
        raise RequestError(f"{text[:200]!r} is not a model's name, which has the form [host/][owner/]model[:tag]")
    host, owner, model, tag = parts.groups()
    hosts = [host.lower()] if host else [REGISTRY, HUB] if owner else [REGISTRY]
    return [Name(_ALIASES.get(host, host), owner or LIBRARY, model, tag or LATEST) for host in hosts]


def parse(text: str) -> Name:
    return meanings(text)[0]


def folder_and_tag(path: str) -> tuple[str, str]:
    """Split PATH[:tag]. A folder whose own name has a colon has no tag."""
    tagged = None if os.path.isdir(path) else _TAGGED.fullmatch(path)
    return (tagged["base"], tagged["tag"].lower()) if tagged else (path, LATEST)


def _untagged(text: str) -> str:
    """A name or path without the `:latest` that means the same as no tag."""
    return re.sub(rf":{LATEST}\Z", "", text, flags=re.IGNORECASE)


def same(first: str, second: str) -> bool:
    """Whether two names or paths are spellings of one."""
    try:
        return parse(first).key == parse(second).key
    except RequestError:
        return _untagged(first) == _untagged(second)


def begins_with(text: str, prefix: str) -> bool:
    """Whether a listed name begins so. The prefix may leave out the host, and letter case does not count."""
    spellings = [text]
    with suppress(RequestError):
        name = parse(text)
        spellings += [str(name), str(name._replace(host=REGISTRY))]  # A name on that registry is written with no host.
    return same(text, prefix) or any(spelling.lower().startswith(prefix.lower()) for spelling in spellings)


def checked_digest(text: str) -> str:
    if not (parts := re.fullmatch(_DIGEST, text)):
        raise RequestError(f"{text[:200]!r} is not a digest, which is sha256: and 64 hexadecimal digits")
    return f"sha256:{parts[1].lower()}"
