"""Export the networks of a torchvision Faster or Mask R-CNN, and its style, for `onnxpost chain`.

python examples/export_torchvision.py maskrcnn_resnet50_fpn parts --weights DEFAULT
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
import torchvision
from torch import Tensor, nn


class Backbone(nn.Module):
    """Normalised images to the feature maps, then each level's objectness, then its deltas."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.body, self.rpn = model.backbone, model.rpn.head
        self.pooled = model.roi_heads.box_roi_pool.featmap_names

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body(images)
        maps = {"0": maps} if isinstance(maps, Tensor) else maps
        objectness, deltas = self.rpn(list(maps.values()))
        return [maps[name] for name in maps if name in self.pooled] + objectness + deltas


def export_parts(
    model: nn.Module, folder: Path, size: tuple[int, int] | None = None, names: Sequence[str] = ()
) -> None:
    """Write backbone.onnx, box_head.onnx, any mask_head.onnx, and style.toml.

    The backbone takes any size; `size` is the one that `onnxpost run` and `--preprocess` use. By
    default it is the size to which the model itself brings a photo of 4:3.
    """
    folder.mkdir(parents=True, exist_ok=True)
    heads, backbone = model.eval().roi_heads, Backbone(model).eval()
    size = size or tuple(model.transform([torch.zeros(3, 480, 640)])[0].tensors.shape[2:])
    images, levels = torch.zeros(1, 3, 128, 128), len(model.rpn.anchor_generator.sizes)
    counts = {
        "features": len(backbone(images)) - 2 * levels,
        "objectness": levels,
        "deltas": levels,
    }
    maps = [f"{kind}{level}" for kind, count in counts.items() for level in range(count)]
    axes = {
        name: {0: "batch", 2: f"{name}_height", 3: f"{name}_width"} for name in ["images", *maps]
    }
    _export(backbone, images, axes, folder / "backbone.onnx")
    exported = onnx.load(folder / "backbone.onnx")
    onnx.helper.set_model_props(exported, {"imgsz": str(list(size)), "names": str(list(names))})
    onnx.save(exported, folder / "backbone.onnx")

    for kind, outputs in (("box", ["logits", "deltas"]), ("mask", ["logits"])):
        pool, *layers = (getattr(heads, f"{kind}_{p}") for p in ("roi_pool", "head", "predictor"))
        if pool is not None:
            regions = torch.zeros(2, model.backbone.out_channels, *pool.output_size)
            axes = {name: {0: "regions"} for name in ["features", *outputs]}
            _export(nn.Sequential(*layers).eval(), regions, axes, folder / f"{kind}_head.onnx")
    (folder / "style.toml").write_text(style_of(model))


def style_of(model: nn.Module) -> str:
    """The model's own settings, as a TOML style."""
    rpn, heads, pool = model.rpn, model.roi_heads, model.roi_heads.box_roi_pool
    (ratios,) = set(rpn.anchor_generator.aspect_ratios)  # the same on every level
    tables = {
        "anchors": {"sizes": rpn.anchor_generator.sizes, "ratios": ratios},
        "proposals": {
            "top_k": rpn.pre_nms_top_n(),
            "count": rpn.post_nms_top_n(),
            "iou": rpn.nms_thresh,
            "score": rpn.score_thresh,
        },
        "regions": {
            "samples": max(pool.sampling_ratio, 0),
            "canonical_size": pool.canonical_scale,
            "canonical_stride": 2**pool.canonical_level,
            "coarsest_stride": 1024,  # every exported map is pooled
        },
        "boxes": {"weights": heads.box_coder.weights},
        "defaults": {
            "score": heads.score_thresh,
            "iou": heads.nms_thresh,
            "max_det": heads.detections_per_img,
            "mean": [round(255 * value, 4) for value in model.transform.image_mean],
            "std": [round(255 * value, 4) for value in model.transform.image_std],
        },
    }
    lines = ["version = 1", 'extends = "torchvision"']
    for table, entries in tables.items():
        lines += ["", f"[{table}]", *(f"{key} = {json.dumps(v)}" for key, v in entries.items())]
    return "\n".join(lines) + "\n"


def _export(network: nn.Module, example: Tensor, axes: dict[str, dict], path: Path) -> None:
    source, *outputs = axes
    torch.onnx.export(
        network,
        (example,),
        path,
        input_names=[source],
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a builder in torchvision.models.detection")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", help="DEFAULT downloads torchvision's; else they are random")
    arguments = parser.parse_args()
    weights = (
        arguments.weights
        and torchvision.models.get_model_weights(arguments.name)[arguments.weights]
    )
    detector = torchvision.models.get_model(arguments.name, weights=weights, weights_backbone=None)
    export_parts(detector, arguments.folder, names=weights.meta["categories"] if weights else ())
