"""Reads files from Xet, the storage behind Hugging Face.

huggingface_hub says where a file is, and its hf_xet fetches it. `hf_hub_download` does the same, but it cannot be
cancelled from another thread, and it discards what it has when it is interrupted.
"""

import logging
from collections.abc import Generator
from importlib.util import find_spec
from typing import Any

from huggingface_hub import constants
from huggingface_hub.utils import XetFileData, build_hf_headers  # type: ignore[attr-defined]

from puna.store.transfer import HttpFile

log = logging.getLogger(__name__)

# Xet's default buffers would take gigabytes, on top of the models that a server holds.
_BUFFERS = {
    "reconstruction.download_buffer_size": "192mb",
    "reconstruction.download_buffer_perfile_size": "64mb",
    "reconstruction.download_buffer_limit": "256mb",
}


def available() -> bool:
    return not constants.HF_HUB_DISABLE_XET and find_spec("hf_xet") is not None


class XetFile:
    """A file read from Xet.

    It falls back to plain HTTP if Xet fails, as it does behind firewalls that block its hosts.
    """

    def __init__(self, location: XetFileData, size: int, fallback: HttpFile) -> None:
        self._location = location
        self._size = size
        self._fallback = fallback
        self._failed = False

    @property
    def parallel(self) -> bool:
        """False unless Xet has failed, since one Xet stream already uses many connections."""
        return self._failed and self._fallback.parallel

    def read(self, start: int, end: int) -> Generator[bytes, None, None]:
        if not self._failed:
            try:
                for chunk in self._stream(start, end):
                    yield chunk
                    start += len(chunk)
                if start < end:
                    raise OSError("its stream ended early")
                return
            except (OSError, RuntimeError, ValueError) as error:
                log.warning("downloading over plain HTTP, since Xet failed: %s", " ".join(str(error).split())[:200])
                self._failed = True
        yield from self._fallback.read(start, end)

    def _stream(self, start: int, end: int) -> Generator[bytes, None, None]:
        import hf_xet

        group = _session().new_download_stream_group(
            token_refresh_url=self._location.refresh_route, token_refresh_headers=build_hf_headers()
        )
        stream = group.download_stream(hf_xet.XetFileInfo(self._location.file_hash, self._size), start=start, end=end)
        try:
            yield from stream
        finally:
            stream.cancel()


def _session() -> Any:
    import hf_xet

    quiet = {"telemetry.enabled": False} if constants.HF_HUB_DISABLE_TELEMETRY else {}
    return hf_xet.XetSession(config=hf_xet.XetConfig().with_config(_BUFFERS | quiet))
