"""Chooses and downloads files from a Hugging Face repository."""

import errno
import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of whichever HTTP client it uses.

from puna.errors import ModelNotFoundError, ResourceError
from puna.models.settings import Settings
from puna.tools import folder
from puna.tools.writer import weight_type

_DEFAULT_TAG = "q4_k_m"
_GGUF = re.compile(r"(?P<model>.+?)(?:-\d{5}-of-(?P<shards>\d{5}))?\.gguf", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[./_-])imatrix\.gguf$", re.IGNORECASE)


class Repository:
    """A repository's list of files. Where the hub is out of reach, its files in the local cache stand in."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cached: Path | None = None
        with self._explained():
            try:
                self.files = huggingface_hub.list_repo_files(name)
            except errors.RepositoryNotFoundError:
                raise
            except (OSError, HTTPError):
                self.cached = snapshot = self._cached_snapshot()
                if snapshot is None:
                    raise
                self.files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def download_gguf(self, tag: str | None) -> list[Path]:
        """The shards of the GGUF model that the tag picks, or nothing if the checkpoint is to be converted."""
        models = gguf_models(self.files)
        convertible = folder.WEIGHTS in self.files or folder.INDEX in self.files
        if convertible and tag is None:
            return []
        chosen = choose(list(models), tag or _DEFAULT_TAG) or (list(models) if tag is None else [])
        if len(chosen) == 1:
            shards = models[chosen[0]]
            snapshot = self._download(shards)
            return [snapshot / shard for shard in shards]
        if convertible and not chosen:
            return []
        if not models:
            raise ModelNotFoundError(f"{self.name} has neither GGUF files nor {folder.WEIGHTS}")
        names = ", ".join(PurePosixPath(model).name for model in chosen or models)
        raise ModelNotFoundError(
            f"{self.name} has no single file for the tag {tag or _DEFAULT_TAG}; use the ending of one of {names}"
        )

    def download_checkpoint(self, tag: str | None) -> Path:
        """The folder to convert. Whatever can be refused is refused before the weights are downloaded."""
        if tag is not None:
            weight_type(tag)
        for needed in ("config.json", "tokenizer.json"):
            if needed not in self.files:
                raise ModelNotFoundError(f"{self.name} has no {needed}, which conversion needs")
        snapshot = self._download(folder.descriptions(self.files))
        folder.find_converter(Settings.read(snapshot / "config.json"))
        # The snapshot's name is its commit, so weights and settings match even if the repository changes meanwhile.
        return self._download(
            [folder.WEIGHTS] if folder.WEIGHTS in self.files else folder.shards(snapshot), snapshot.name
        )

    def _download(self, files: list[str], revision: str | None = None) -> Path:
        if self.cached:
            return self.cached
        with self._explained():
            patterns = [glob.escape(file) for file in files]
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns))

    def _cached_snapshot(self) -> Path | None:
        try:
            return Path(huggingface_hub.snapshot_download(self.name, local_files_only=True, allow_patterns=[]))
        except errors.LocalEntryNotFoundError:
            return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelNotFoundError(
                f"{self.name} is gated; accept its terms on Hugging Face, then set HF_TOKEN or run `hf auth login`"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise ModelNotFoundError(
                f"{self.name} is no file, folder or Hugging Face repository; check the name, or set HF_TOKEN if private"
            ) from error
        except errors.OfflineModeIsEnabled as error:
            raise ModelNotFoundError(f"{self.name} is not downloaded; unset HF_HUB_OFFLINE to fetch it") from error
        except (OSError, ValueError, HTTPError) as error:
            reason = " ".join(str(error).split())
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                raise ResourceError(f"cannot store {self.name}: {reason}; make room or set HF_HOME") from error
            raise ModelNotFoundError(f"cannot download {self.name}: {reason}") from error


def gguf_models(files: list[str]) -> dict[str, list[str]]:
    """Each whole GGUF model among some files: its path less the shard number and extension, and its files in order."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for file in sorted(files):
        if (match := _GGUF.fullmatch(file)) and not _NOT_A_MODEL.search(file):
            groups[match["model"], int(match["shards"] or 1)].append(file)
    return {model: shards for (model, count), shards in groups.items() if len(shards) == count}


def choose(models: list[str], tag: str) -> list[str]:
    """The models whose names end in the tag. A name that only adds words to another's, as in UD-Q4_K_M, gives way."""
    ending = re.compile(rf"(^|[/._-]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    stems = {model: model[: match.start()] for model in models if (match := ending.search(model))}
    shortest = min(stems.values(), key=len, default="")
    if all(stem.startswith(shortest) for stem in stems.values()):
        return [model for model, stem in stems.items() if stem == shortest]
    return list(stems)
