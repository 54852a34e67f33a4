"""Models' names and blobs' digests. Every path in the store is made from these, so they are strict."""

import re
from typing import Annotated, NamedTuple

from msgspec import Meta

from puna.errors import RequestError

REGISTRY, HUB, LIBRARY, LATEST = "registry.ollama.ai", "hf.co", "library", "latest"
PART = r"\w[\w.-]{0,95}"

_DIGEST = r"sha256[:-]([0-9a-fA-F]{64})"
_HOST = r"\w[\w-]{0,62}(?:(?:\.[\w-]{1,63}){1,8}(?::\d{1,5})?|:\d{1,5})|localhost"
_NAME = re.compile(rf"(?:(?:(?:https?://)?({_HOST})/)?({PART})/)?({PART})/?(?::({PART}))?", re.ASCII | re.IGNORECASE)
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


def checked_digest(text: str) -> str:
    if not (parts := re.fullmatch(_DIGEST, text)):
        raise RequestError(f"{text[:200]!r} is not a digest, which is sha256: and 64 hexadecimal digits")
    return f"sha256:{parts[1].lower()}"
