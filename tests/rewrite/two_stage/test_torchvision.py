"""With the same weights, torchvision's own answers."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxpost
from onnxpost.graphs.two_stage.proposals import match_anchors
from onnxpost.graphs.two_stage.roi import roi_align, roi_pool
from onnxpost.model.structure import metadata_of
from tests.graphs.test_roi import RAMP, pyramid
from tests.support.helpers import OPSETS, crowd, evaluate, session

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
detection = torchvision.models.detection
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EXPORTER = Path(__file__).parents[3] / "examples" / "export_torchvision.py"


def rois(images, boxes):
    return torch.tensor(np.c_[images, boxes], dtype=torch.float32)


@pytest.mark.parametrize("opset", [15, 16, OPSETS[-1]])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(opset, aligned, samples):
    (_, noise, _), boxes, images = pyramid()
    for cells, stride in ((np.vstack([RAMP, -RAMP]), 32), (noise, 8)):
        found = evaluate(
            lambda c, b, i, s=stride: roi_align(c, b, s, 7, samples, aligned, i),
            *(cells, boxes, images),
            opset=opset,
        )
        expected = torchvision.ops.roi_align(
            torch.tensor(cells), rois(images, boxes), 7, 1 / stride, samples, aligned
        )
        np.testing.assert_allclose(found, expected, atol=3e-5)


def test_roi_pool():
    (_, cells, _), boxes, images = pyramid()
    boxes[:9] = boxes[:9].round() // 4 * 4  # half cells show the rounding
    found = evaluate(lambda c, b, i: roi_pool(c, b, 8, 7, i), cells, boxes, images)
    expected = torchvision.ops.roi_pool(torch.tensor(cells), rois(images, boxes), 7, 1 / 8)
    np.testing.assert_array_equal(found, expected)


def test_matching():
    priors, boxes = crowd(0, anchors=200)[0][0], crowd(1, anchors=5)[0][0]
    overlaps = torchvision.ops.box_iou(torch.tensor(boxes), torch.tensor(priors))
    expected = detection._utils.Matcher(0.7, 0.3, allow_low_quality_matches=True)(overlaps)
    np.testing.assert_array_equal(evaluate(match_anchors, priors, boxes), expected)


class Strided(torch.nn.Module):
    """The cheapest backbone there is. Weights this large give scores that differ."""

    def __init__(self, strides, channels):
        super().__init__()
        self.out_channels = channels
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(3, channels, 3, s, 1) for s in strides)

    def forward(self, images):
        maps = {str(level): layer(images) for level, layer in enumerate(self.layers)}
        return maps if len(maps) > 1 else maps["0"]


def heads(channels):
    return {
        "box_head": detection.faster_rcnn.TwoMLPHead(channels * 49, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 6),
    }


def mask_rcnn():
    """torchvision's defaults throughout, with enough channels for the MatMul form of RoIAlign."""
    return detection.MaskRCNN(
        Strided([4, 8, 16, 32, 64], 48),
        mask_head=torch.nn.Identity(),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(48, 8, 6),
        **heads(48),
    )


def like_mobilenet():
    """Two levels of one stride, every anchor size on each, and a threshold on objectness."""
    anchors = detection.rpn.AnchorGenerator(((32, 64, 128),) * 3, ((0.5, 1, 2),) * 3)
    return detection.FasterRCNN(
        Strided([32, 32, 64], 8),
        rpn_anchor_generator=anchors,
        rpn_score_thresh=0.5,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0", "1"], 7, 2),
        **heads(8),
    )


def one_map():
    return detection.FasterRCNN(
        Strided([16], 8),
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((32, 64),), ((0.5, 1),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 7, -1),
        bbox_reg_weights=(5, 5, 2, 2),
        **heads(8),
    )


@pytest.mark.parametrize("architecture", [mask_rcnn, like_mobilenet, one_map])
def test_the_same_weights_give_the_same_detections(architecture, tmp_path):
    torch.manual_seed(0)
    model = architecture().eval()
    for weights in model.rpn.parameters():
        torch.nn.init.normal_(weights, std=0.06)
    model.transform.min_size = (320,)
    runpy.run_path(str(EXPORTER))["export_parts"](model, tmp_path)
    assert metadata_of(onnx.load(tmp_path / "backbone.onnx"))["imgsz"] == "[320, 448]"
    style = "torchvision" if architecture is mask_rcnn else tmp_path / "style.toml"
    run = session(onnxpost.chain(*sorted(tmp_path.glob("*.onnx")), style=style, verify=False))
    for batch, size in ((1, (288, 352)), (2, (96, 160))):
        model.transform.min_size, pixels = (size[0],), torch.rand(batch, 3, *size)
        with torch.no_grad():
            expected, prepared = model(list(pixels)), model.transform(list(pixels))[0].tensors
        found = run(images=prepared.numpy())
        for image, own in enumerate(expected):
            count = len(own["scores"])
            assert found["count"][image] == count > 20
            # Scores that differ only by rounding may come in either order.
            order = torch.cdist(
                own["boxes"].double(), torch.tensor(found["boxes"][image]).double()
            ).argmin(1)
            np.testing.assert_allclose(found["scores"][image, :count], own["scores"], 1e-4)
            np.testing.assert_allclose(found["boxes"][image, order], own["boxes"], atol=2e-3)
            np.testing.assert_array_equal(found["labels"][image, order], own["labels"])
            if "masks" in own:
                margins = own["masks"][:, 0].numpy() - 0.5
                sure = abs(margins) > 1e-4
                assert (margins > 1e-4).sum() > 1000
                assert ((found["masks"][image, order] == (margins > 0)) | ~sure).all()
