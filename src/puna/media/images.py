"""Decodes an image, in any form that a caller may give it, to upright 8-bit RGB."""

import base64
import hashlib
import io
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from puna.errors import RequestError

MOST_BYTES = 128 << 20
MOST_PIXELS = 80_000_000  # below the size at which Pillow warns
MOST_ASPECT = 1000
WHOLE_PIXELS = 32_000_000  # a larger image is halved, which still leaves more detail than encoders take by default

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow has other formats, some of which run programs
_STRIP_PIXELS = 1 << 18
# Bytes for each pixel of the file that a decoder needs besides its result. A progressive JPEG keeps all coefficients.
_DECODER_BYTES = {"WEBP": 12, "AVIF": 12, "TIFF": 8}
_COEFFICIENT_BYTES = 2
_RESULT_BYTES = 10  # for each pixel of the result, of which Pillow and NumPy have copies while it is turned or resized
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class ImageInput:
    """An image and the digest of its content. It may not have been decoded yet."""

    digest: bytes
    content: bytes | NDArray[np.uint8]
    what: str  # how error messages refer to it

    def pixels(self) -> NDArray[np.uint8]:
        return _decoded(self.content, self.what) if isinstance(self.content, bytes) else self.content

    def peak_bytes(self) -> int:
        """The peak memory for decoding and resizing the image, estimated from its header."""
        if not isinstance(self.content, bytes):
            return _RESULT_BYTES * self.content.size // 3
        with _reading(self.what):
            image = _opened(self.content, self.what)
        decoder = _DECODER_BYTES.get(image.format or "", 0)
        if image.info.get("progressive"):
            decoder = _COEFFICIENT_BYTES * len(image.getbands())
        decoding = decoder * image.width * image.height
        factor = _drafted(image)
        pixels = image.width * image.height
        decoding += pixels * (1 if image.mode in ("1", "L", "P") else 4)
        return max(decoding + 4 * pixels // factor**2, _RESULT_BYTES * pixels // factor**2) + 32 * _STRIP_PIXELS


def given(image: Any, what: str) -> ImageInput:
    """Accept a file's bytes or path, a data URL, a Pillow image or an array.

    A string is never taken as a path or a URL to fetch.
    """
    if isinstance(image, np.ndarray):
        image = _from_array(image, what)
    if isinstance(image, Image.Image):
        pixels = _decoded(image, what)
        digest = hashlib.sha256(f"pixels {pixels.shape}".encode())
        digest.update(pixels.data)
        return ImageInput(digest.digest(), pixels, what)
    data = _bytes_of(image, what)
    if len(data) > MOST_BYTES:
        raise RequestError(f"{what} has more than {MOST_BYTES >> 20} MiB; scale it down")
    digest = hashlib.sha256(b"file ")
    digest.update(data)
    return ImageInput(digest.digest(), data, os.fsdecode(image) if isinstance(image, os.PathLike) else what)


def _bytes_of(image: object, what: str) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, os.PathLike):
        try:
            with open(os.path.expanduser(image), "rb") as file:
                return file.read(MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise RequestError(f"cannot read the image {os.fsdecode(image)!r}: {reason}") from error
    if not isinstance(image, str):
        raise RequestError(f"{what} is a {type(image).__name__}; give a path, bytes, a Pillow image or an array")
    if not (header := _DATA_URL.match(image)):
        raise RequestError(
            f"{what} is {reprlib.repr(image)}, but puna fetches no images: give it inline, as a base64 data URL, "
            "or in Python as bytes or a pathlib.Path"
        )
    try:
        return base64.b64decode("".join(image[header.end() :].split()), validate=True)
    except ValueError as error:
        raise RequestError(f"{what} is not valid base64: {error}") from error


def _from_array(array: NDArray[Any], what: str) -> Image.Image:
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise RequestError(f"{what} must be an array of uint8 that is [row, column] or [row, column, 3 or 4]")
    return Image.fromarray(array)


def _decoded(source: bytes | Image.Image, what: str) -> NDArray[np.uint8]:
    """Decode to an RGB array. An animation gives its first frame."""
    with _reading(what):
        image = _opened(source, what)
        image = _flattened(image, _factor(image) if image is source else _drafted(image))
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)


def _opened(source: bytes | Image.Image, what: str) -> Image.Image:
    """Open an image and check its size. Only the header is read."""
    image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
    if image.width * image.height > MOST_PIXELS:
        raise _too_large(what)
    if not 0 < max(image.size) <= MOST_ASPECT * min(image.size):
        raise RequestError(f"{what} is {image.width} by {image.height} pixels, which is too thin; crop or pad it")
    return image


def _factor(image: Image.Image) -> int:
    return 2 if image.width * image.height > WHOLE_PIXELS else 1


def _drafted(image: Image.Image) -> int:
    """Lets a JPEG's decoder do the halving, and gives the factor by which the image is still to be reduced."""
    if _factor(image) > 1:
        image.draft(None, (image.width // 2, image.height // 2))
    return _factor(image)


def _flattened(image: Image.Image, factor: int) -> Image.Image:
    """A reduced copy in RGB. It is made in strips, since each step of the conversion is a copy too."""
    image.load()
    flat = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    rows = factor * max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        flat.paste(_in_rgb(strip).reduce(factor), (0, top // factor))
    flat.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return flat


def _too_large(what: str) -> RequestError:
    return RequestError(f"{what} has more than {MOST_PIXELS // 10**6} million pixels; scale it down")


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"{what} is not an image that puna reads; use one of {', '.join(_FORMATS)}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_large(what) from error
    except Exception as error:  # Pillow's readers raise nearly every kind on a damaged file
        raise RequestError(f"{what} is damaged: {error}; save it again") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip instead of scaling
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = image.point(lambda x: x * 255)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
