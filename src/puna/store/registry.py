"""Pulls from and pushes to Ollama's registry, or any that speaks its dialect of the OCI protocol."""

import base64
import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec

from puna.errors import ModelFileError, ModelNotFoundError, RequestError
from puna.store import blobs, download, manifest, manifest_store, names, transfer, weights
from puna.store.blobs import PendingLayer
from puna.store.manifest import Layer, Manifest, ModelConfig, decode
from puna.store.model import StoredModel
from puna.store.names import Name
from puna.store.progress import ProgressEvent, Report
from puna.store.transfer import Response

_PART = 100 << 20  # the storage behind a registry limits the size of one request
_MAX_ANSWER = 1 << 16


class _Token(msgspec.Struct):
    token: str


class Registry:
    """One repository of a registry."""

    def __init__(self, name: Name, insecure: bool, report: Report) -> None:
        self.name = name
        self._report = report
        self._token = ""
        origin = f"{'http' if insecure else 'https'}://{name.host}"
        if name.host == names.REGISTRY:
            origin = os.environ.get("PUNA_REGISTRY") or f"https://{name.host}"
            if not origin.startswith(("http://", "https://")):
                raise ModelNotFoundError(f"there is no model {name} here, and PUNA_REGISTRY names no Ollama registry")
        self._url = f"{origin.rstrip('/')}/v2/{name.repository}"

    def pull(self) -> StoredModel:
        """Of a manifest list, only the variant that puna runs is stored."""
        self._report(ProgressEvent("pulling manifest"))
        accepted = {"Accept": f"{manifest.LIST}, {manifest.MEDIA_TYPE}"}
        text = manifest.gguf_variant(self._get(self._manifest_url, accepted), self.name, self._small)
        listed = decode(text, Manifest, f"the manifest of {self.name}")
        listed.require_runnable(self.name)
        config = self._small(listed.config.digest)
        _check_family(decode(config, ModelConfig, f"the configuration of {self.name}"))
        parts = [self._part(layer) for layer in listed.layers or []]
        parts.append(PendingLayer(listed.config, partial(blobs.write, listed.config.digest, [config])))
        # The model may be refused.
        for part in sorted(parts, key=lambda part: part.layer.media_type != manifest.MODEL):
            part.stored()
            self._report(download.pulling(part.layer, part.layer.size))
        self._report(ProgressEvent("writing manifest"))
        return manifest_store.publish(self.name, text, parts)

    def _part(self, layer: Layer) -> PendingLayer:
        nearby = [blobs.path(layer.digest, folder) for folder in manifest_store.ollama_folders()]
        remote = partial(transfer.HttpFile, partial(self._open, "GET", self._blob_url(layer.digest)), layer.size)
        return download.blob(layer, remote, nearby, self._report)

    def _small(self, digest: str) -> bytes:
        """A small blob, such as the config, that is needed before any is stored."""
        data = blobs.read_small(digest, [blobs.root(), *manifest_store.ollama_folders()]) or self._get(
            self._blob_url(digest), {}
        )
        if blobs.digest_of(data) != digest:
            raise ModelFileError(f"the download of {digest} was damaged; pull it again")
        return data

    def _get(self, url: str, headers: dict[str, str]) -> bytes:
        return transfer.fetch(partial(self._open, "GET", url, headers), manifest.MAX_TEXT, self._report)

    def push(self, entry: manifest_store.ManifestEntry) -> None:
        self._report(ProgressEvent("retrieving manifest"))
        entry.model()
        entry.parts()  # This checks that every blob is present, even a draft's.
        listed = entry.manifest()
        if len(listed.of(manifest.MODEL)) > 1:
            raise RequestError(f"{self.name} is in shards, which Ollama cannot run; merge them and create it again")
        for layer in listed.blobs:
            start = ProgressEvent(f"pushing {layer.digest[7:19]}", layer.digest, layer.size)
            if self._send("HEAD", self._blob_url(layer.digest), {}, also=404).status_code == 404:
                self._upload(layer, blobs.path(layer.digest, entry.folder), start)
            self._report(replace(start, completed=layer.size))
        self._report(ProgressEvent("pushing manifest"))
        text = entry.text()
        headers = {"Content-Type": manifest.MEDIA_TYPE, "Content-Length": str(len(text))}
        self._send("PUT", self._manifest_url, headers, lambda: [text])

    @property
    def _manifest_url(self) -> str:
        return f"{self._url}/manifests/{self.name.tag}"

    def _blob_url(self, digest: str) -> str:
        return f"{self._url}/blobs/{digest}"

    def _upload(self, layer: Layer, file: Path, start: ProgressEvent) -> None:
        sums: dict[int, bytes] = {}  # Ollama's registry wants the ETag that its storage gives a file sent in parts

        def content(offset: int) -> Iterator[bytes]:
            chunks = islice(blobs.read(file, offset), _PART // blobs.CHUNK)
            md5 = hashlib.md5(usedforsecurity=False)
            for chunk in blobs.reported(chunks, replace(start, completed=offset), self._report):
                md5.update(chunk)
                yield chunk
            sums[offset] = md5.digest()

        url = _next_url(self._send("POST", f"{self._url}/blobs/uploads/", {}))
        for offset in range(0, layer.size, _PART):
            size = min(_PART, layer.size - offset)
            headers = {
                "Content-Type": "application/octet-stream",
                "Content-Length": str(size),
                "Content-Range": f"{offset}-{offset + size - 1}",
            }
            url = _next_url(self._send("PATCH", url, headers, partial(content, offset)))
        etag = f"{hashlib.md5(b''.join(sums.values()), usedforsecurity=False).hexdigest()}-{len(sums)}"
        self._send("PUT", _with_query(url, [("digest", layer.digest), ("etag", etag)]), {"Content-Length": "0"})

    def _send(self, *arguments: Any, **keywords: Any) -> Response:
        """Make a request as `_open` does, for its status and headers alone."""

        def once() -> Response:
            with self._open(*arguments, **keywords) as response:
                return response

        return transfer.retrying(once, self._report)

    @contextmanager
    def _open(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        content: Callable[[], Iterable[bytes]] | None = None,
        also: int = 0,
    ) -> Iterator[Response]:
        """A successful response, or one of the status `also`. A token is fetched if the registry asks for one."""
        for may_retry in (True, False):
            token = {"Authorization": f"Bearer {self._token}"} if self._token and self._is_ours(url) else {}
            with transfer.request(method, url, headers | token, content() if content else None) as response:
                if response.is_success or response.status_code == also:
                    yield response
                    return
                if response.status_code != 401 or not may_retry:
                    raise self._refusal(response)
                challenge = response.headers.get("WWW-Authenticate", "")
            self._token = self._fetch_token(dict(re.findall(r'(\w+)="([^"]*)"', challenge)))

    def _is_ours(self, url: str) -> bool:
        return url.split("/")[:3] == self._url.split("/")[:3]

    def _fetch_token(self, challenge: dict[str, str]) -> str:
        if not self._is_ours(realm := challenge.get("realm", "")):
            raise ModelNotFoundError(f"the registry of {self.name} asks for a sign-in that is not at its own address")
        scopes = [("scope", scope) for scope in challenge.get("scope", "").split()]
        fresh = [("ts", str(int(time.time()))), ("nonce", secrets.token_urlsafe(16))]
        url = _with_query(realm, sorted([("service", challenge.get("service", "")), *scopes, *fresh]))
        with transfer.request("GET", url, _signature(url)) as response:
            if not response.is_success:
                raise self._refusal(response)
            return decode(transfer.body(response, _MAX_ANSWER), _Token, "the registry's token").token

    def _refusal(self, response: Response) -> ModelNotFoundError:
        if response.status_code == 404:
            return ModelNotFoundError(f"there is no model {self.name} on {self.name.host}; check the name and tag")
        if response.status_code in (401, 403):
            return ModelNotFoundError(
                f"{self.name.host} denies access to {self.name}; add ~/.ollama/id_ed25519.pub to your account there"
            )
        said = " ".join(next(response.iter_text(300), "").split())
        return transfer.NetworkError(f"{self.name.host} answered {response.status_code} for {self.name}: {said}")


def _check_family(config: ModelConfig) -> None:
    """Ollama records the architecture of a model's first file, which may be its projector."""
    if config.model_family not in ("", "unknown", "clip"):
        weights.check_architecture(config.model_family)


def _next_url(response: Response) -> str:
    location = response.headers.get("Docker-Upload-Location") or response.headers.get("Location")
    if not location:
        raise transfer.NetworkError(f"{response.url.host} did not say where to upload; check that it is a registry")
    return urljoin(str(response.url), location)


def _with_query(url: str, pairs: list[tuple[str, str]]) -> str:
    return f"{url}{'&' if urlsplit(url).query else '?'}{urlencode(pairs)}"


def _signature(url: str) -> dict[str, str]:
    """Ollama's Authorization header. The user's key signs this one request, so it is of no use at another address."""
    file = Path.home() / ".ollama" / "id_ed25519"
    if not file.is_file():
        return {}

    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    try:
        key = serialization.load_ssh_private_key(file.read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise RequestError(f"cannot read the key {file}: {error}") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise RequestError(f"{file} is not an Ed25519 key")
    empty = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    signed = base64.b64encode(key.sign(f"GET,{url},{empty}".encode()))
    return {"Authorization": f"{public.split()[1].decode()}:{signed.decode()}"}
