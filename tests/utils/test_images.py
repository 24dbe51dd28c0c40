import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from onnxpost import OnnxpostError
from onnxpost.scenes import generate_scene
from onnxpost.utils.images import find_images, read_image, readable_images
from tests.support.helpers import SHAPES

PHOTO = generate_scene(3).image[:120]
GREY = np.asarray(Image.fromarray(PHOTO).convert("L"))
ORIENTATION = 0x0112
# How a camera stores an upright picture, for each value of EXIF's orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def saved(path, image, **settings):
    image.save(path, **settings)
    return path


def turned(orientation):
    image = Image.fromarray(STORED[orientation](PHOTO))
    exif = image.getexif()
    exif[ORIENTATION] = orientation
    return image, exif


def assert_looks_like(actual, expected, error=0):
    expected = np.broadcast_to(np.atleast_3d(expected), PHOTO.shape)
    assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
    assert abs(actual.astype(int) - expected).mean() <= error


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation(tmp_path, suffix, orientation):
    image, exif = turned(orientation)
    path = saved(tmp_path / f"a.{suffix}", image, exif=exif)
    assert_looks_like(read_image(path), PHOTO, error=5)
    with Image.open(path) as opened:
        assert_looks_like(read_image(opened), PHOTO, error=5)
        assert_looks_like(read_image(opened), PHOTO, error=5)


@pytest.mark.parametrize(
    ("mode", "suffix", "expected", "error"),
    [
        ("L", "jpg", GREY, 3),
        ("LA", "png", GREY, 0),
        ("RGBA", "png", PHOTO, 0),
        ("P", "png", PHOTO, 3),
        ("P", "gif", PHOTO, 3),
        ("CMYK", "jpg", PHOTO, 5),
        ("CMYK", "tif", PHOTO, 0),
        ("RGB", "bmp", PHOTO, 0),
    ],
)
def test_modes(tmp_path, mode, suffix, expected, error):
    path = saved(
        tmp_path / f"a.{suffix}",
        Image.fromarray(PHOTO).convert(mode, palette=Image.Palette.ADAPTIVE),
    )
    assert_looks_like(read_image(path), expected, error)


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "<u2"), ("tif", ">u2"), ("pgm", "<u2")])
def test_16_bit_grey_is_scaled_and_not_clipped(tmp_path, suffix, dtype):
    deep = (GREY.astype(int) * 257).astype(dtype)
    assert_looks_like(read_image(saved(tmp_path / f"a.{suffix}", Image.fromarray(deep))), GREY)


def test_a_signed_16_bit_tiff_is_read(tmp_path):
    path = saved(
        tmp_path / "a.tif", Image.fromarray(GREY.astype(np.uint16) << 7), tiffinfo={339: 2}
    )
    assert Image.open(path).mode == "I"  # as for 32 bits. Tag 339 says that the samples are signed.
    assert_looks_like(read_image(path), GREY // 2)


def png(width, height, depth, rows):
    """A colour PNG, of kinds that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_16_bit_colour(tmp_path):
    rows = b"".join(b"\0" + row.tobytes() for row in (PHOTO.astype(int) * 257).astype(">u2"))
    (tmp_path / "a.png").write_bytes(png(160, 120, 16, rows))
    assert_looks_like(read_image(tmp_path / "a.png"), PHOTO)


def test_what_is_transparent_is_white(tmp_path):
    cut_out = Image.new("RGBA", (1, 1), (0, 0, 0, 0))
    assert read_image(saved(tmp_path / "a.png", cut_out)).tolist() == [[[255, 255, 255]]]
    palette = saved(tmp_path / "b.png", Image.new("P", (1, 1)), transparency=0)
    assert read_image(palette).tolist() == [[[255, 255, 255]]]


def test_arrays():
    assert_looks_like(read_image(GREY), GREY)
    assert_looks_like(read_image(GREY[..., None]), GREY)
    assert_looks_like(read_image(np.dstack([PHOTO, 0 * GREY])), PHOTO)


@pytest.mark.parametrize("array", [PHOTO / 255, PHOTO[None], PHOTO.transpose(2, 0, 1), PHOTO[:0]])
def test_other_arrays_are_refused(array):
    with pytest.raises(OnnxpostError, match=r"uint8 \[height, width, 3\]"):
        read_image(array)


def encoded(kind, image=None, **settings):
    return saved(io.BytesIO(), image or Image.fromarray(PHOTO), format=kind, **settings).getvalue()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "unknown format"),
        (encoded("JPEG")[:1500], "truncated"),
        (encoded("PNG")[:9000], "truncated"),
        (png(50_000, 50_000, 8, b""), "Scale it down"),
        (encoded("TIFF", Image.new("F", (2, 2))), "unknown range"),
        (encoded("TIFF", Image.new("I", (2, 2), 200)), "unknown range"),
    ],
    ids=["empty", "page", "cut-jpeg", "cut-png", "huge", "floats", "integers"],
)
def test_unreadable_files(tmp_path, contents, cause):
    (tmp_path / "a.jpg").write_bytes(contents)
    with pytest.raises(OnnxpostError, match=rf"a\.jpg: .*{cause}"):
        read_image(tmp_path / "a.jpg")


def test_an_unknown_format_where_another_library_has_patched_pillow(monkeypatch):
    monkeypatch.setattr(Image, "open", lambda _: __import__("an_absent_heif_reader"))
    with pytest.raises(OnnxpostError, match="unknown format"):
        read_image("a.jpg")


@pytest.mark.filterwarnings("ignore")
def test_damaged_metadata_does_not_cost_the_photo(tmp_path):
    image, exif = turned(6)
    exif.update({0x010F: "Maker", 0x011A: 72.0, 0x0128: 2, 0x8769: {0x829A: 0.01, 0xA002: 160}})
    whole, rng = exif.tobytes(), np.random.default_rng(0)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(6, len(whole))] = rng.choice([0, 1, 2, 3, 5, 7, 11, 255])
        assert read_image(saved(tmp_path / "a.jpg", image, exif=bytes(damaged))).size == PHOTO.size
    assert read_image(saved(tmp_path / "a.png", image, exif=b"junk" * 9)).size == PHOTO.size


def test_find_images(tmp_path):
    wanted = ["B.JPG", "a.jpeg", "c.heic", "more/d.Png"]
    for name in [*wanted, "._a.jpeg", ".cache/e.jpg", "labels.txt", "folder.jpg/notes.md"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert set(find_images(tmp_path)) == {tmp_path / name for name in wanted}


def test_linked_folders_are_followed_once_and_numbers_are_in_order(tmp_path):
    for name in ("set/real/f10.jpg", "set/real/f2.jpg", "far/a.jpg", "beside.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    root = tmp_path / "set"
    for link, target in {"alias": "real", "x": "../far", "y": "../far", "up": ".."}.items():
        (root / link).symlink_to(target)
    assert find_images(root) == [root / "real/f2.jpg", root / "real/f10.jpg", root / "x/a.jpg"]
    (root / "unmounted").symlink_to("../gone")
    with pytest.raises(OnnxpostError, match="unmounted"):
        find_images(root)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_16_bit_grey_with_fewer_bits_of_data(tmp_path, bits):
    deep = Image.fromarray(GREY.astype(np.uint16) << bits - 8)
    assert_looks_like(read_image(saved(tmp_path / "a.png", deep)), GREY)


def test_16_bit_colour_with_12_bits_of_data_is_explained(tmp_path):
    rows = b"".join(b"\0" + row.tobytes() for row in (PHOTO.astype(int) << 4).astype(">u2"))
    (tmp_path / "a.png").write_bytes(png(160, 120, 16, rows))
    with pytest.raises(OnnxpostError, match="12 of their 16 bits"):
        read_image(tmp_path / "a.png")


def test_a_damaged_file_among_others_is_left_out_with_a_warning(tmp_path):
    (damaged := tmp_path / "a\nb.jpg").touch()
    good = saved(tmp_path / "c.png", Image.fromarray(PHOTO))
    with pytest.warns(UserWarning, match=r"a\\nb\.jpg.*left out"):
        assert [title for title, _ in readable_images(tmp_path)] == [str(good)]
    for images in (damaged, [good, tmp_path / "misspelt.png"]):
        with pytest.raises(OnnxpostError, match="cannot read"):
            list(readable_images(images))


def test_commands_keep_a_name_on_one_line_and_pass_on_no_warning_of_pillows(
    tmp_path, cli, monkeypatch
):
    assert cli("dump", tmp_path / "a\nb.onnx").err.count("\n") == 1
    model, photo = tmp_path / "a\nb.onnx", saved(tmp_path / "a.png", Image.fromarray(PHOTO))
    assert cli("attach", SHAPES, "-o", model, "--no-verify").out.endswith("a\\nb.onnx\n")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 160 * 100)
    assert cli("run", model, photo)[::2] == (0, "")
