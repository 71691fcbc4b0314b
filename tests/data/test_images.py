"""Pillow writes the files, and OpenCV decodes them."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import frostline as fl
from frostline.data import decoding
from frostline.data.images import read_image

CLEAN = cv2.resize(np.random.default_rng(0).integers(256, size=(2, 3, 3), dtype=np.uint8), (64, 48))
GREY = np.array(Image.fromarray(CLEAN).convert("L"))
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}


def read_back(tmp_path, image, kind, channels=3, **options):
    exact = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    image.save(path := tmp_path / f"é 1.{kind}", kind, **exact, **options)
    return read_image(path, channels).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "BMP"])
def test_transparency_is_dropped(tmp_path, kind):
    image = Image.fromarray(CLEAN)
    image.putalpha(90)
    assert np.array_equal(read_back(tmp_path, image, kind), CLEAN)
    assert np.abs(read_back(tmp_path, image, kind, channels=1)[..., 0] - GREY).max() <= 1


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("values", [GREY, GREY.astype(np.uint16) * 257], ids=["8", "16"])
def test_grey_fills_every_channel(tmp_path, kind, values):
    assert np.array_equal(read_back(tmp_path, Image.fromarray(values), kind), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("kind", "noise"), [("JPEG", 3), ("TIFF", 0)])
def test_cmyk(tmp_path, kind, noise):
    got = read_back(tmp_path, Image.fromarray(CLEAN).convert("CMYK"), kind)
    assert np.abs(got - CLEAN).max() <= noise


@pytest.mark.parametrize("orientation", TURNS)
@pytest.mark.parametrize(
    ("kind", "mode", "noise"),
    [("JPEG", "RGB", 4), ("PNG", "RGB", 0), ("WEBP", "RGB", 0), ("TIFF", "RGBA", 0)],
)
def test_exif_turns_the_image_upright(tmp_path, kind, mode, noise, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    stored = Image.fromarray(CLEAN).convert(mode).transpose(Image.Transpose[TURNS[orientation]])
    assert np.abs(read_back(tmp_path, stored, kind, exif=exif) - CLEAN).max() <= noise


def claiming(kind, side):
    """A small file whose header claims this side."""
    Image.fromarray(CLEAN).save(file := io.BytesIO(), kind)
    data = bytearray(file.getvalue())
    if kind == "PNG":
        struct.pack_into(">2I", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif kind == "JPEG":
        struct.pack_into(">2H", data, data.index(b"\xff\xc0") + 5, side, side)
    elif kind == "BMP":
        struct.pack_into("<2i", data, 18, side, side)
    elif kind == "TIFF":
        for place in (18, 30):
            struct.pack_into("<I", data, place, side)
    elif kind == "GIF":
        struct.pack_into("<2H", data, 6, side, side)
    else:
        data = data.replace(b"64 48", b"%d %d" % (side, side))
    return data


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF", "GIF", "PPM"])
def test_a_huge_image_is_refused_without_decoding(tmp_path, monkeypatch, kind):
    decoded = []
    monkeypatch.setattr(decoding.cv2, "imdecode", lambda *given: decoded.append(given))
    (tmp_path / "a").write_bytes(claiming(kind, 14_143))
    with pytest.raises(fl.FrostlineError, match="larger than 200 megapixels"):
        read_image(tmp_path / "a")
    assert not decoded
    (tmp_path / "a").write_bytes(claiming(kind, 14_142))
    with pytest.raises(fl.FrostlineError, match="cannot be read"):
        read_image(tmp_path / "a")
    assert len(decoded) == 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_an_image_that_is_cut_short_is_refused(tmp_path, kind):
    Image.fromarray(CLEAN).save(file := io.BytesIO(), kind)
    (tmp_path / "a").write_bytes(file.getvalue()[:-100])
    with pytest.raises(fl.FrostlineError, match="cut short"):
        read_image(tmp_path / "a")
