"""Turns a model's name into the path of a GGUF file, downloading and converting once where needed."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.errors import ModelNotFoundError, ResourceError
from puna.files import home, replacing

Progress = Callable[[int, int], None]

# Raise this when the layout changes, or when files converted earlier must be made again.
_VERSION = 1
_PART = r"\w[\w.-]{0,95}"
_TAGGED = re.compile(rf"(?P<base>.+?)(?::(?P<tag>{_PART}))?", re.ASCII | re.DOTALL)
_REPOSITORY = re.compile(rf"(?:(?:https://)?(?:hf|huggingface)\.co/)?({_PART}/{_PART})/?", re.ASCII | re.IGNORECASE)
_UNTAGGED = "latest"


def locate(name: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """The GGUF file for a path, a Hugging Face folder or `owner/repo`; the last two may end in `:tag`.

    While a model is converted, `progress` is called with the bytes written and their total.
    """
    name = os.fspath(name)
    if os.path.isfile(path := os.path.expanduser(name)):
        return Path(path)
    if os.path.isdir(path):
        return _from_folder(Path(path), _UNTAGGED, progress)
    if not (parts := _TAGGED.fullmatch(path)):
        raise ModelNotFoundError("the model's name is empty; give a GGUF file, a folder or owner/repo")
    base, tag = parts["base"], (parts["tag"] or _UNTAGGED).lower()
    if os.path.isdir(base):
        return _from_folder(Path(base), tag, progress)
    if not base.lower().endswith(".gguf"):
        if repository := _REPOSITORY.fullmatch(base):
            return _from_hub(repository[1], tag, progress)
        if re.fullmatch(_PART, base):
            raise ModelNotFoundError(
                f"{name!r} is no file or folder, and Ollama names are not supported yet; use Hugging Face's owner/repo"
            )
    raise ModelNotFoundError(f"{name!r} is no file or folder, nor a Hugging Face name of the form owner/repo[:tag]")


def _from_folder(folder: Path, tag: str, progress: Progress | None) -> Path:
    from puna.tools.folder import sources

    stats = {source.relative_to(folder): source.stat() for source in sources(folder)}
    state = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    converted = _root() / "folders" / _digest(folder.resolve()) / tag / f"{_digest(state)}.gguf"
    if converted.exists():
        return converted

    from puna.tools.convert import convert

    with _locked(converted.parent):
        if not converted.exists():
            convert(folder, converted, None if tag == _UNTAGGED else tag, progress)
            for stale in set(converted.parent.glob("*.gguf")) - {converted}:
                stale.unlink()
    return converted


def _from_hub(repository: str, tag: str, progress: Progress | None) -> Path:
    entry = _root() / "hub" / repository.lower() / tag
    converted, pointer = entry / "model.gguf", entry / "downloaded"

    def stored() -> Path | None:
        if converted.exists():
            return converted
        # Downloads stay in huggingface_hub's cache, which the user may have cleared since.
        files = [Path(os.fsdecode(line)) for line in pointer.read_bytes().splitlines()] if pointer.exists() else []
        return files[0] if files and all(file.exists() for file in files) else None

    if found := stored():
        return found

    from puna.store import hub

    remote = hub.Repository(repository)
    with _locked(entry):
        if found := stored():
            return found
        asked = None if tag == _UNTAGGED else tag
        if files := remote.download_gguf(asked):
            with replacing(pointer) as partial:
                partial.write_bytes(b"\n".join(map(os.fsencode, files)))
            return files[0]

        from puna.tools.convert import convert

        convert(remote.download_checkpoint(asked), converted, asked, progress, name=repository.partition("/")[2])
    return converted


def _root() -> Path:
    return home() / "models" / f"v{_VERSION}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """Hold one entry of the store, so that processes asking for the same model do the work once."""
    from filelock import FileLock

    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock"):
            for abandoned in entry.glob(".*.partial"):  # Left by a process that was killed while writing.
                abandoned.unlink()
            yield
    except OSError as error:
        raise ResourceError(f"cannot use {entry}: {error.strerror}; set PUNA_HOME to a writable folder") from error
