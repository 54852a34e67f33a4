"""Photos as people have them, and the steps that processors share."""

import base64
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import settings, strategies
from PIL import Image
from support import relative_error
from support.vision_models import picture, saved

from puna import RequestError
from puna.media import images, shaping
from puna.media.images import given

PHOTO = picture(48, 32)


def pixels(image):
    return given(image, "the image").pixels()


def distance(image, expected):
    return np.abs(pixels(image).astype(int) - np.asarray(expected)).max()


def decoded(data):
    """What is left of a picture in a lossy format."""
    return Image.open(io.BytesIO(data)).convert("RGB")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_formats(kind):
    data = saved(PHOTO, kind)
    assert distance(data, decoded(data) if kind in ("JPEG", "WEBP", "GIF", "AVIF") else PHOTO) == 0


def test_every_way_of_giving_an_image(tmp_path):
    (path := tmp_path / "é photo.PNG").write_bytes(data := saved(PHOTO))
    url = "DATA:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n")
    for image in (data, bytearray(data), path, url, PHOTO, Image.open(path), np.asarray(PHOTO)[:, :, ::-1][:, :, ::-1]):
        assert distance(image, PHOTO) == 0
    assert len({given(image, "").digest for image in (data, path, url)}) == 1


def test_pixels_in_another_shape_have_another_digest():
    assert given(np.zeros((2, 3), np.uint8), "").digest != given(np.zeros((3, 2), np.uint8), "").digest


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, kind, exif=exif)
    opened = Image.open(io.BytesIO(data))
    upright = np.rot90(decoded(saved(PHOTO, kind)), turns)
    assert distance(data, upright) == distance(opened, upright) == 0
    assert opened.size == PHOTO.size  # the caller's own is left alone


def test_what_is_transparent_is_white():
    clear = Image.new("RGBA", (4, 4), (255, 0, 0, 0))
    palette = Image.new("P", (4, 4))
    for data in (saved(clear), saved(clear.convert("LA")), saved(palette, "GIF", transparency=0), saved(clear, "WEBP")):
        assert distance(data, 255) == 0
    assert pixels(Image.new("RGBA", (1, 1), (0, 0, 0, 128))).tolist() == [[[127, 127, 127]]]


def test_grey_cmyk_sixteen_bits_and_animations():
    grey = np.asarray(PHOTO.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    real = Image.fromarray(grey.astype(np.float32) / 255)
    for data in (saved(PHOTO.convert("L")), saved(deep), saved(deep, "TIFF")):
        assert distance(data, grey[..., None]) == 0
    assert distance(saved(real, "TIFF"), grey[..., None]) == 0
    cmyk = saved(PHOTO.convert("CMYK"), "JPEG")
    assert distance(cmyk, decoded(cmyk)) == 0
    assert distance(saved(Image.new("1", (1, 1), 1)), 255) == 0
    assert distance(saved(PHOTO, "PNG", save_all=True, append_images=[picture(48, 32, 1)]), PHOTO) == 0


def test_a_phone_picture_of_fifty_megapixels_is_decoded_at_half_its_size():
    photo = given(saved(Image.new("RGB", (8160, 6144), "red"), "JPEG"), "the photo")
    assert photo.pixels().shape == (3072, 4080, 3)
    assert photo.peak_bytes() < 3 * 8160 * 6144


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_large_image_is_halved_in_strips_and_then_turned(kind, monkeypatch):
    monkeypatch.setattr(images, "WHOLE_PIXELS", 1000)
    monkeypatch.setattr(images, "_STRIP_PIXELS", 250)
    exif = Image.Exif()
    exif[0x0112] = 6
    odd = picture(47, 33)
    stored = Image.open(io.BytesIO(saved(odd, kind)))
    stored.draft("RGB", (23, 16))  # only a JPEG decoder can halve an image itself
    expected = np.rot90(stored if kind == "JPEG" else stored.reduce(2), -1)
    if kind == "TIFF":  # Pillow turns it as it decodes, so the odd row and column are on other sides
        expected = np.asarray(stored.transpose(Image.Transpose.ROTATE_270).reduce(2))
    assert distance(saved(odd, kind, exif=exif), expected) == 0


def claiming(width, height):
    """A small PNG file whose header states this size."""
    data = saved(PHOTO)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"", "not an image"),
        (b"<svg/>", "not an image"),
        (saved(PHOTO, "EPS"), "not an image"),
        (saved(PHOTO, "JPEG")[:-200], "damaged"),
        (saved(PHOTO)[:200], "damaged"),
        (claiming(10_000, 10_000), "million pixels"),
        (claiming(100_000, 100_000), "million pixels"),
        (Image.new("RGB", (2000, 1)), "too thin"),
        (np.zeros((0, 0, 3), np.uint8), "too thin"),
        (np.zeros((4, 4, 3)), "uint8"),
        ("data:image/png;base64,@@", "base64"),
        ("photo.png", "fetches no images"),
        (Path("missing.png"), "cannot read"),
        (7, "is a int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(image, cause):
    with pytest.raises(RequestError, match=cause):
        pixels(image)


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=150, deadline=None)
@for_all(
    strategies.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), strategies.integers(0, 400), strategies.binary(max_size=3)
)
def test_a_damaged_file_is_read_or_refused(kind, place, noise):
    data = saved(PHOTO, kind)
    try:
        assert pixels(data[:place] + noise + data[place + 1 :]).shape[2] == 3
    except RequestError as error:
        assert str(error).startswith("the image")


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("corners", "antialias"), [(False, False), (True, False), (False, True)])
def test_position_embeddings_are_interpolated_as_in_pytorch(method, corners, antialias):
    grid = np.random.default_rng(0).standard_normal((7, 6, 3), np.float32)
    for size in [(3, 12), (1, 6), (20, 5)]:
        theirs = torch.nn.functional.interpolate(
            torch.tensor(grid).permute(2, 0, 1)[None], size, mode=method, align_corners=corners, antialias=antialias
        )
        ours = shaping.interpolated(grid, *size, method, corners=corners, antialias=antialias)
        assert relative_error(ours, theirs[0].permute(1, 2, 0).numpy()) < 1e-5
