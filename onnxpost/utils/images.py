"""Finding pictures, and reading them as a viewer shows them."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.utils.files import PathLike, visible_files
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import plain

Pixels: TypeAlias = NDArray[np.uint8]
ImageSource: TypeAlias = PathLike | Pixels | Image.Image

# Those that Pillow may not read are here too, so that they are reported and not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".jxl", ".jp2", ".tif", ".tiff", ".bmp", ".gif", ".tga", ".ppm", ".pgm", ".pnm"),
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class NamedImage(NamedTuple):
    title: str  # for reports
    source: ImageSource
    name: Path  # below the folder that it was found in


def named_images(
    images: ImageSource | Iterable[ImageSource], skip: Path | None = None
) -> Iterator[NamedImage]:
    """One image or many, with folders opened. `skip` is left out where it lies inside one."""
    if isinstance(images, str | os.PathLike | Image.Image | np.ndarray):
        images = images if isinstance(images, np.ndarray) and images.ndim == 4 else [images]
    for index, source in enumerate(images):
        if not isinstance(source, str | os.PathLike):
            yield NamedImage(f"image-{index}", source, Path(f"image-{index}"))
        elif os.path.isdir(source):  # noqa: PTH112, since Path.is_dir raises on some names
            yield from _in_folder(Path(source), skip)
        else:
            yield NamedImage(os.fspath(source), source, Path(Path(source).name))


def readable_images(
    images: ImageSource | Iterable[ImageSource], progress: str = ""
) -> Iterator[tuple[str, Pixels]]:
    """The title and the pixels of each image. A damaged file among others is only warned of.

    `progress` is the label of a progress bar, if there is to be one.
    """
    named, failures = list(named_images(images)), 0
    for title, source, _ in tracked(named, progress, bool(progress)):
        try:
            yield plain(title), read_image(source)
        except OnnxpostError as error:
            failures += 1
            if failures == len(named) or not os.path.lexists(title):
                raise
            warnings.warn(f"{error}. It is left out", stacklevel=1)


def _in_folder(folder: Path, skip: Path | None) -> list[NamedImage]:
    paths = find_images(folder)
    if skip is not None and folder.resolve() in skip.resolve().parents:
        skipped = folder / skip.resolve().relative_to(folder.resolve())
        paths = [path for path in paths if skipped not in path.parents]
    if not paths:
        raise OnnxpostError(f"there are no images in {folder}: give a folder of JPEG or PNG files")
    return [NamedImage(str(path), path, path.relative_to(folder)) for path in paths]


def find_images(folder: PathLike) -> list[Path]:
    """The pictures in a folder and in those below it, by name. Hidden ones are left out."""
    return visible_files(folder, _SUFFIXES)


def read_image(source: ImageSource) -> Pixels:
    """RGB [H, W, 3], upright. What is transparent in a picture is white.

    An array is grey, RGB or RGBA. Its alpha is ignored: cameras leave that channel at any value.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise OnnxpostError(
            f"an image cannot be a {type(source).__name__}: give a path, a Pillow image or a uint8 "
            "NumPy array"
        )
    try:
        if isinstance(source, Image.Image):
            return _from_array(_from_pillow(source))
        with Image.open(source) as image:
            return _from_pillow(image)
    # Ultralytics patches Pillow to import a HEIF reader when it knows no format.
    except (UnidentifiedImageError, ImportError):
        problem = "it is empty, damaged or in an unknown format. Save it as JPEG or PNG"
    except Image.DecompressionBombError:
        problem = f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Scale it down"
    except OnnxpostError as error:
        problem = str(error)
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        problem = getattr(error, "strerror", None) or f"{error}. Save or download it again"
    raise OnnxpostError(f"cannot read the image {plain(source)}: {problem}")


def _from_pillow(image: Image.Image) -> Pixels:
    is_wide_tiff = image.format == "TIFF" and image.getexif().get(ExifTags.Base.BitsPerSample) == 32
    is_deep = ";16" in str(getattr(image, "tile", ""))  # in how the file stores its samples
    image.load()  # which turns a TIFF upright, and drops its orientation
    # Not ImageOps.exif_transpose: it writes the metadata back, and fails on any odd tag.
    with suppress(SyntaxError, KeyError):  # unreadable EXIF, or none that asks for a turn
        image = image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    if image.mode == "F" or is_wide_tiff:
        raise ValueError("its pixels have 32 bits and an unknown range, not 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        values = np.asarray(image).clip(0, 65535)
        # Cameras store 10, 12 or 14 bits in 16, and only the values tell how many.
        depth = next(bits for bits in (8, 10, 12, 14, 16) if int(values.max()) < 1 << bits)
        image = Image.fromarray((values >> depth - 8).astype(np.uint8))
    elif is_deep and np.asarray(image.convert("RGB")).max() < 1 << 4:  # Pillow kept the top 8 bits
        raise OnnxpostError(
            "its colours use at most 12 of their 16 bits, so it would be nearly black. Scale them "
            "to the full range, or save it with 8 bits"
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(pixels: Pixels) -> Pixels:
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        raise OnnxpostError(
            f"the image is {pixels.dtype} {shape_text(pixels.shape)}: give one image as uint8 "
            "[height, width, 3], with values from 0 to 255"
        )
    pixels = np.atleast_3d(pixels)
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
