"""Pulls from Hugging Face: GGUF files as they are, and checkpoints by converting them."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of whichever HTTP client it uses.
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from puna.errors import ModelFileError, ModelNotFoundError
from puna.models.settings import JsonConfig
from puna.store import (
    blobs,
    builder,
    download,
    hf_cache,
    manifest,
    manifest_store,
    names,
    repository_template,
    tags,
    transfer,
    xet,
)
from puna.store.blobs import PendingLayer
from puna.store.manifest import Layer
from puna.store.model import Directives, StoredModel
from puna.store.names import Name
from puna.store.progress import ProgressEvent, Report
from puna.workshop.convert import folder
from puna.workshop.quantize.mixes import find_mix

T = TypeVar("T")

_MAX_SMALL_FILE = 1 << 26  # Hugging Face keeps larger ones apart, by their SHA-256


class NoRepositoryError(ModelNotFoundError):
    """The repository does not exist, or this user may not see it."""


def pull(name: Name, report: Report) -> StoredModel:
    report(ProgressEvent("pulling manifest"))
    repository = _Repository(name, report)
    with blobs.locked(name.key, report):
        return repository.pull()


def convert_cached(name: Name, report: Report) -> StoredModel | None:
    """Convert a checkpoint that is whole in the Hugging Face cache, without the network."""
    for snapshot in hf_cache.snapshots(hf_cache.folder(name.repository)):
        tokenizer = folder.tokenizer_files({path.name for path in snapshot.glob("*")})
        if all((snapshot / file).exists() for file in ["config.json", *tokenizer, *folder.shards(snapshot)]):
            with blobs.locked(name.key, report), blobs.scratch() as scratch:
                parts = builder.converted(snapshot, scratch, _tag(name), name.model, report)
                return builder.assemble(name, parts, Directives(), report)
    return None


def _tag(name: Name) -> str | None:
    return None if name.tag.lower() == names.LATEST else name.tag


class _Repository:
    """The files of one commit, so that they match even if the repository changes meanwhile."""

    def __init__(self, name: Name, report: Report) -> None:
        self._name = name
        self._tag = _tag(name)
        self._report = report
        self._api = huggingface_hub.HfApi()
        self._cached = hf_cache.folder(name.repository)
        self._digests: set[str] = set()  # of the large files that have been asked for
        self._commit = self._ask(lambda: self._api.model_info(name.repository, timeout=transfer.SECONDS)).sha
        tree = self._ask(lambda: list(self._api.list_repo_tree(name.repository, revision=self._commit, recursive=True)))
        self._files = {file.path: file for file in tree if isinstance(file, RepoFile)}

    def pull(self) -> StoredModel:
        if not (shards := self._gguf_shards()):
            return self._convert()
        parts = [self._part(manifest.MODEL, file) for file in shards]
        parts += [self._part(manifest.PROJECTOR, file) for file in tags.projector(self._files)]
        if draft := tags.draft({path: file.size for path, file in self._files.items()}, shards):
            parts.append(self._part(manifest.DRAFT, draft))
        for part in parts:
            part.stored()
            self._report(download.pulling(part.layer, part.layer.size))
        directives = Directives(template=self._template(parts[: len(shards)]))
        return builder.assemble(self._name, parts, directives, self._report)

    def _template(self, shards: list[PendingLayer]) -> str:
        weights = manifest_store.weights_path([shard.layer for shard in shards], blobs.root())
        if not (files := repository_template.needed_files(weights, self._files)):
            return ""
        with blobs.scratch() as scratch:
            self._gather(files, scratch)
            return repository_template.read(scratch)

    def _gguf_shards(self) -> list[str]:
        """The shards of the GGUF model that the tag selects, or none if the checkpoint is to be converted."""
        models = tags.gguf_models(self._files)
        tag = self._tag
        repository = self._name.repository
        convertible = self._has_declared_weights() or (not models and self._other_weights())
        if convertible and tag is None:
            return []
        chosen = tags.default(list(models)) if tag is None else tags.choose(list(models), tag)
        if len(chosen) == 1:
            return models[chosen[0]]
        if convertible and not chosen:
            return []
        if not models:
            raise ModelNotFoundError(
                f"{repository} has neither safetensors weights nor a GGUF model; a draft or projector cannot run alone"
            )
        choices = ", ".join(PurePosixPath(model).name for model in chosen or models)
        raise ModelNotFoundError(
            f"{repository} has no single file for the tag {tag or tags.DEFAULTS[0]}; use the ending of one of {choices}"
        )

    def _has_declared_weights(self) -> bool:
        return folder.WEIGHTS in self._files or folder.INDEX in self._files

    def _other_weights(self) -> list[str]:
        return folder.other_weights(self._files, self._name.repository) if "config.json" in self._files else []

    def _weights(self, checkpoint: Path) -> list[str]:
        if not self._has_declared_weights():
            return self._other_weights()
        return [folder.WEIGHTS] if folder.WEIGHTS in self._files else folder.shards(checkpoint)

    def _convert(self) -> StoredModel:
        """Download and convert the checkpoint. An unsupported one is refused before its weights are downloaded."""
        if self._tag is not None:
            find_mix(self._tag)
        descriptions = folder.descriptions(self._files)
        sources = descriptions + sorted(file for file in self._files if file.endswith(".safetensors"))
        state = blobs.digest_of(ascii([(file, self._files[file].blob_id) for file in sources]).encode())
        if (entry := manifest_store.own_entries().get(self._name.key)) and entry.is_converted_from(state):
            return entry.model()
        with blobs.scratch() as scratch:
            checkpoint = scratch / "checkpoint"
            self._gather(["config.json"], checkpoint)
            converter = folder.find_converter(JsonConfig.read(checkpoint / "config.json"))
            tokenizer = folder.needed_tokenizer_files(self._files, converter)
            self._gather(sorted({*tokenizer, *descriptions} - {"config.json"}), checkpoint)
            self._gather(self._weights(checkpoint), checkpoint)
            parts = builder.converted(checkpoint, scratch, self._tag, self._name.model, self._report)
            model = builder.assemble(self._name, parts, Directives(), self._report, converted_from=state)
        manifest_store.release(self._digests)
        return model

    def _gather(self, files: list[str], checkpoint: Path) -> None:
        if missing := [file for file in files if file not in self._files]:
            raise ModelNotFoundError(f"{self._name.repository} has no {missing[0]}, which conversion needs")
        for file in files:
            if self._files[file].lfs:
                blobs.link(self._part(manifest.MODEL, file).stored(), checkpoint / file)
            else:
                blobs.with_parents(checkpoint / file).write_bytes(self._small(file))

    def _part(self, media_type: str, file: str) -> PendingLayer:
        if not (lfs := self._files[file].lfs):
            return blobs.from_bytes(media_type, self._small(file))
        sha256 = self._hidden_hash(file) if "*" in lfs.sha256 else lfs.sha256
        layer = Layer(media_type, names.checked_digest(f"sha256:{sha256}"), lfs.size)
        self._digests.add(layer.digest)
        nearby = [self._cached / "blobs" / sha256] if self._cached else []
        nearby += [blobs.path(layer.digest, other) for other in manifest_store.ollama_folders()]
        return download.blob(layer, partial(self._remote, file, lfs.size), nearby, self._report)

    def _hidden_hash(self, file: str) -> str:
        """A file's SHA-256 in a gated repository, which lists hashes as asterisks and reveals them only to authorized
        users.
        """
        try:
            return self._metadata(file).etag or ""
        except NoRepositoryError as error:
            raise self._gated() from error

    def _remote(self, file: str, size: int) -> download.RemoteFile:
        plain = transfer.HttpFile(partial(self._open, file), size)
        location = self._metadata(file).xet_file_data if self._files[file].xet_hash and xet.available() else None
        return xet.XetFile(location, size, plain) if location else plain

    def _metadata(self, file: str) -> huggingface_hub.HfFileMetadata:
        ask = partial(huggingface_hub.get_hf_file_metadata, timeout=transfer.SECONDS, endpoint=self._api.endpoint)
        return self._ask(lambda: ask(self._url(file)))

    def _small(self, file: str) -> bytes:
        """Download a file that is not in LFS, and check it against its Git blob id."""
        self._report(ProgressEvent(f"pulling {file}"))
        data = transfer.fetch(partial(self._open, file, {}), _MAX_SMALL_FILE, self._report)
        if hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() != self._files[file].blob_id:
            raise ModelFileError(f"the download of {file} from {self._name.repository} was damaged; pull it again")
        return data

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(
            self._name.repository, file, revision=self._commit, endpoint=self._api.endpoint
        )

    def _ask(self, call: Callable[[], T]) -> T:
        """Make one of huggingface_hub's calls."""
        return transfer.retrying(self._explained()(call), self._report)

    def _gated(self) -> ModelNotFoundError:
        return ModelNotFoundError(
            f"{self._name.repository} is gated; accept its terms on Hugging Face,"
            " then set HF_TOKEN or run `hf auth login`"
        )

    @contextmanager
    def _open(self, file: str, headers: dict[str, str]) -> Iterator[transfer.Response]:
        with transfer.request("GET", self._url(file), build_hf_headers() | headers) as response:
            with self._explained():
                hf_raise_for_status(response)
            yield response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        repository = self._name.repository
        try:
            yield
        except errors.GatedRepoError as error:
            raise self._gated() from error
        except errors.RepositoryNotFoundError as error:
            raise NoRepositoryError(
                f"{repository} is no file, folder or Hugging Face repository; check the name, set HF_TOKEN if it is"
                f" private, or write ollama.com/{repository} for Ollama's registry"
            ) from error
        except errors.OfflineModeIsEnabled as error:
            raise transfer.NetworkError(f"{repository} is not downloaded; unset HF_HUB_OFFLINE to fetch it") from error
        except (OSError, ValueError, HTTPError) as error:
            if isinstance(error, errors.HfHubHTTPError):
                transfer.check_not_busy(error.response)
            raise transfer.NetworkError(f"cannot download {repository}: {' '.join(str(error).split())}") from error
