"""A small one-stage detector with a YOLOv8-style head: [B, 4 + C, N], no suppression."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss

from onnxpost.scenes import CLASS_NAMES, Scene

# The box sides, in pixels, that each stride answers for.
SIDES_BY_STRIDE = {8: (0, 48), 16: (32, 72), 32: (56, 1000)}
WIDTH = 40


def block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class ShapesYolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = nn.Sequential(block(3, 12, 2), block(12, 24, 2), block(24, 24))
        self.stages = nn.ModuleList(
            nn.Sequential(first, block(inputs, WIDTH, 2), block(WIDTH, WIDTH))
            for first, inputs in ((stem, 24), (nn.Identity(), WIDTH), (nn.Identity(), WIDTH))
        )
        self.necks = nn.ModuleList(block(WIDTH, WIDTH) for _ in SIDES_BY_STRIDE)
        self.box_branches = nn.ModuleList(
            nn.Sequential(block(WIDTH, 32), nn.Conv2d(32, 4, 1)) for _ in SIDES_BY_STRIDE
        )
        self.class_branches = nn.ModuleList(
            nn.Sequential(block(WIDTH, 24), nn.Conv2d(24, len(CLASS_NAMES), 1))
            for _ in SIDES_BY_STRIDE
        )

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Centre-size boxes [B, 4, N] and class logits [B, C, N]."""
        maps = []
        for stage in self.stages:
            images = stage(images)
            maps.append(images)
        for level in (1, 0):
            maps[level] = maps[level] + functional.interpolate(maps[level + 1], scale_factor=2.0)
        boxes, logits = [], []
        for level, stride in enumerate(SIDES_BY_STRIDE):
            features = self.necks[level](maps[level])
            rows, columns = (torch.arange(side) + 0.5 for side in features.shape[2:])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1)
            offset, size = self.box_branches[level](features).flatten(2).split(2, dim=1)
            boxes.append(torch.cat([cells + offset, size.exp() * 3], dim=1) * stride)
            logits.append(self.class_branches[level](features).flatten(2) - 4)
        return torch.cat(boxes, dim=2), torch.cat(logits, dim=2)

    def forward(self, images: Tensor) -> Tensor:
        boxes, logits = self.predict(images)
        return torch.cat([boxes, logits.sigmoid()], dim=1)

    def loss(self, images: Tensor, scenes: Sequence[Scene]) -> Tensor:
        boxes, logits = self.predict(images)
        corners = box_convert(boxes.transpose(1, 2), "cxcywh", "xyxy")
        targets, box_losses = torch.zeros_like(logits), []
        for index, scene in enumerate(scenes):
            owners = assign(scene)
            (anchors,) = np.nonzero(owners >= 0)
            found, wanted = corners[index, anchors], torch.tensor(scene.boxes[owners[anchors]])
            box_losses.append(generalized_box_iou_loss(found, wanted))
            # Scores learn the box's quality, so that the best box of a cluster leads it.
            quality = box_iou(found.detach(), wanted).diagonal()
            targets[index, scene.labels[owners[anchors]], anchors] = quality
        box_loss = torch.cat(box_losses)
        class_loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return 3 * box_loss.mean() + class_loss / len(box_loss)

    def export(self, folder: Path) -> None:
        path = folder / "shapes.onnx"
        torch.onnx.export(
            self,
            (torch.zeros(1, 3, 160, 160),),
            path,
            input_names=["images"],
            output_names=["output0"],
            dynamic_axes={
                "images": {0: "batch", 2: "height", 3: "width"},
                "output0": {0: "batch", 2: "anchors"},
            },
            opset_version=17,
            dynamo=False,
        )
        model = onnx.load(path)
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4 + len(CLASS_NAMES)
        metadata = {"names": str(dict(enumerate(CLASS_NAMES))), "imgsz": "[160, 160]"}
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)


def assign(scene: Scene) -> np.ndarray:
    """Each anchor answers for the object seen at its centre, if its level fits; else -1."""
    sides = scene.boxes[:, 2] - scene.boxes[:, 0]
    levels = []
    for stride, (least, most) in SIDES_BY_STRIDE.items():
        owners = scene.owners[stride // 2 :: stride, stride // 2 :: stride].ravel()
        levels.append(np.where((least <= sides[owners]) & (sides[owners] < most), owners, -1))
    return np.concatenate(levels)
