"""The preprocessor_config.json with which Hugging Face models state how they take images."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import Options
from onnxpost.utils.files import files_among, read_text


def options_beside(model: object) -> dict[str, Any]:
    """What that file states, if one lies beside the model's file or above its folder `onnx`."""
    if not isinstance(model, str | os.PathLike):
        return {}
    folder = Path(model).absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    if not (paths := files_among(*(each / "preprocessor_config.json" for each in folders))):
        return {}
    try:
        options = _options(json.loads(read_text(paths[0])))
        return Options.parse(options).model_dump(include=set(options))
    except (ValueError, TypeError, AttributeError, KeyError, ArithmeticError) as error:
        raise OnnxpostError(f"cannot read {paths[0]} ({error}): correct it, or move it") from None


def _options(config: dict[str, Any]) -> dict[str, Any]:
    unit = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    keys = ("image_mean", "image_std")
    scaling = [config[key] for key in keys] if config.get("do_normalize") else (0, 1)
    mean, std = (np.round(np.multiply(each, unit), 3).tolist() for each in scaling)
    options, size = {"channels": "rgb", "mean": mean, "std": std}, config.get("size") or {}
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if "height" in size:  # OWLv2 pads to a square first, with half of white
        fit = {"fit": "corner", "fill": 128} if config.get("do_pad") else {"fit": "stretch"}
        return options | fit | {"size": (size["height"], size["width"])}
    if "max_height" in size:
        return options | {"size": (size["max_height"], size["max_width"])}
    if longest := size.get("longest_edge"):
        return options | {"size": (size.get("shortest_edge", longest), longest)}
    return options
