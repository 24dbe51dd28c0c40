"""Reading pictures."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from onnxpost.errors import OnnxpostError
from onnxpost.files import PathLike

Pixels: TypeAlias = NDArray[np.uint8]
ImageSource: TypeAlias = PathLike | Pixels


def read_image(source: ImageSource) -> Pixels:
    """RGB [H, W, 3], upright."""
    if isinstance(source, np.ndarray):
        return source
    try:
        with Image.open(source) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise OnnxpostError(f"cannot read the image {source}: {error}") from None
