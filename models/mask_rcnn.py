"""torchvision's Mask R-CNN, shrunk to fit the generated scenes."""

import runpy
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from yolo import block

from onnxpost.scenes import CLASS_NAMES, Scene

WIDTH = 24
SIDE = 160
EXPORTER = Path(__file__).parents[1] / "examples" / "export_torchvision.py"


class Pyramid(nn.Module):
    """Feature maps at strides 4, 8 and 16, and one at 32 for the RPN alone."""

    out_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Sequential(block(3, 12, 2), block(12, 24, 2), block(24, 24))
        middle = nn.Sequential(block(24, 32, 2), block(32, 32))
        top = nn.Sequential(block(32, 48, 2), block(48, 48), block(48, 48))
        self.stages = nn.ModuleList([stem, middle, top])
        self.neck = FeaturePyramidNetwork([24, 32, 48], WIDTH, LastLevelMaxPool(), nn.BatchNorm2d)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = OrderedDict()
        for level, stage in enumerate(self.stages):
            maps[str(level)] = images = stage(images)
        return self.neck(maps)


class ShapesMaskRcnn(MaskRCNN):
    def __init__(self) -> None:
        classes = len(CLASS_NAMES) + 1
        super().__init__(
            Pyramid(),
            min_size=SIDE,
            max_size=SIDE,
            rpn_anchor_generator=AnchorGenerator(((22,), (36,), (56,), (80,)), ((0.5, 1, 2),) * 4),
            rpn_pre_nms_top_n_train=100,
            rpn_post_nms_top_n_train=100,
            rpn_pre_nms_top_n_test=200,
            rpn_post_nms_top_n_test=100,
            box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2, canonical_scale=64),
            box_head=faster_rcnn.TwoMLPHead(WIDTH * 7 * 7, 96),
            box_predictor=faster_rcnn.FastRCNNPredictor(96, classes),
            box_batch_size_per_image=40,
            box_positive_fraction=0.3,
            mask_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 14, 2, canonical_scale=64),
            mask_head=mask_rcnn.MaskRCNNHeads(WIDTH, [16, 16], 1),
            mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 12, classes),
        )

    def loss(self, images: Tensor, scenes: Sequence[Scene]) -> Tensor:
        targets = [
            {
                "boxes": torch.tensor(scene.boxes),
                "labels": torch.tensor(scene.labels + 1),
                "masks": torch.tensor(scene.masks, dtype=torch.uint8),
            }
            for scene in scenes
        ]
        return sum(self(list(images), targets).values())

    def export(self, folder: Path) -> None:
        export_parts = runpy.run_path(str(EXPORTER))["export_parts"]
        export_parts(self, folder / "shapes_rcnn", (SIDE, SIDE), ["background", *CLASS_NAMES])
