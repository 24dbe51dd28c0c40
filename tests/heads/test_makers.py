"""Heads against their makers' own post-processing."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxpost
from onnxpost.reference.decode import prior_levels
from onnxpost.rewrite.splicing.bare_detector import examine
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import floats, passthrough, photo_feed, session


def run(tensors, head, **options):
    bare = passthrough([tuple(each.shape) for each in tensors])
    names = [value.name for value in bare.graph.output]
    model = onnxpost.attach(bare, head=head, outputs=names, verify=False, **options)
    return session(model)(**{f"in{at}": np.asarray(each) for at, each in enumerate(tensors)})


def assert_equal(found, boxes, scores, labels, least=10, atol=2e-3):
    """Equal scores may come in either order."""
    count = found["count"][0]
    assert count == len(scores) >= least
    ours = np.column_stack([found[name][0, :count] for name in ("boxes", "scores", "labels")])
    theirs = np.column_stack([np.asarray(each) for each in (boxes, scores, labels)])
    np.testing.assert_allclose(ours[:, 4], np.sort(theirs[:, 4])[::-1], atol=1e-5)
    assert abs(ours[:, None] - theirs).max(2).min(0).max() < atol


@pytest.mark.parametrize(
    ("name", "builder", "size"),
    [
        ("ssd", "ssd300_vgg16", (300, 300)),
        ("ssdlite", "ssdlite320_mobilenet_v3_large", (320, 320)),
        ("retinanet", "retinanet_resnet50_fpn", (160, 224)),
        ("fcos", "fcos_resnet50_fpn", (160, 224)),
    ],
)
def test_torchvision(name, builder, size, monkeypatch):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    for initialiser in ("kaiming_uniform_", "kaiming_normal_", "xavier_uniform_", "normal_"):
        # Only the shapes of the features matter, and drawing weights takes seconds.
        monkeypatch.setattr(torch.nn.init, initialiser, lambda tensor, *_, **__: tensor)

    def shape_only(conv, x, weight, _):
        one = torch.conv2d(x[:, :1], weight[:1, :1], None, conv.stride, conv.padding, conv.dilation)
        return torch.zeros(len(x), len(weight), *one.shape[2:])

    monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", shape_only)
    model = getattr(torchvision.models.detection, builder)(weights_backbone=None, num_classes=5)
    rng, tensors = torch.Generator().manual_seed(0), {}

    def randomise(module, inputs, outputs):
        for key, values in outputs.items():
            tensors[key] = torch.randn(values.shape, generator=rng) * (1 + (key == "cls_logits"))
        if name == "fcos":
            tensors["bbox_regression"].abs_()
        return tensors

    model.head.register_forward_hook(randomise)
    model.transform.min_size, model.transform.max_size = (size[0],), size[1]
    with torch.no_grad():
        (theirs,) = model.eval()([torch.zeros(3, *size)])
    keys = [key for key in ("cls_logits", "bbox_regression", "bbox_ctrness") if key in tensors]
    found = run([tensors[key] for key in keys], {"extends": name, "input_size": size})
    assert_equal(found, theirs["boxes"], theirs["scores"], theirs["labels"], least=100)


@pytest.mark.parametrize(("name", "processor"), [("detr", "Detr"), ("rtdetr", "RTDetr")])
def test_transformers(name, processor):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 300, 12, generator=rng) * 3 - 5
    outputs = SimpleNamespace(logits=logits, pred_boxes=torch.rand(1, 300, 4, generator=rng))
    post_process = getattr(
        transformers, f"{processor}ImageProcessor"
    )().post_process_object_detection
    (theirs,) = post_process(outputs, target_sizes=[(480, 640)])
    found = run([logits, outputs.pred_boxes], {"extends": name, "input_size": (480, 640)})
    assert_equal(found, theirs["boxes"], theirs["scores"], theirs["labels"])


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n_seg", "yolo11n_pose"])
def test_ultralytics_on_trained_models(zoo, name):
    torch, nms = pytest.importorskip("torch"), pytest.importorskip("ultralytics.utils.nms")
    path = zoo / "models" / f"{name}.onnx"
    model = onnxpost.attach(path, score=0.005, verify=False)
    feed = photo_feed(model, zoo / "images" / "bus.jpg")
    found, bare = session(model)(**feed), session(path)(**feed)
    classes, table = read_recipe(model).head.num_classes, torch.from_numpy(bare["output0"])
    (rows,) = nms.non_max_suppression(table, 0.005, 0.7, nc=classes, max_time_img=60)
    assert_equal(found, rows[:, :4], rows[:, 4], rows[:, 5], least=5)
    if "pose" in name:
        np.testing.assert_allclose(found["keypoints"][0, : len(rows)].reshape(-1, 51), rows[:, 6:])
    if "seg" in name:
        from ultralytics.utils.ops import process_mask

        prototypes = torch.from_numpy(bare["output1"][0])
        masks = process_mask(prototypes, rows[:4, 6:], rows[:4, :4], (640, 640), upsample=True)
        assert (found["masks"][0, :4] != masks.numpy()).sum() < 0.01 * masks.sum()


def exported_head(tmp_path, kind, end2end, **settings):
    """One of Ultralytics' heads, with random weights, on pooled pixels: the module and its file."""
    torch, modules = pytest.importorskip("torch"), pytest.importorskip("ultralytics.nn.modules")
    torch.manual_seed(0)
    head = getattr(modules, kind)(nc=7, end2end=end2end, ch=(16, 16, 16), **settings)
    head.stride, head.export, head.format = torch.tensor([8.0, 16, 32]), True, "onnx"
    head.end2end = end2end
    head.bias_init()

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = head
            self.stems = torch.nn.ModuleList(torch.nn.Conv2d(3, 16, 1, s) for s in (8, 16, 32))

        def forward(self, image):
            return self.head([stem(image) * 30 for stem in self.stems])

    detector, image = Detector().eval(), torch.rand(1, 3, 128, 192)
    torch.onnx.export(detector, (image,), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    return tmp_path / "m.onnx", image.numpy()


@pytest.mark.filterwarnings("ignore")
def test_ultralytics_rotated(tmp_path):
    path, image = exported_head(tmp_path, "OBB", end2end=False)
    import torch
    from ultralytics.utils.nms import non_max_suppression
    from ultralytics.utils.ops import xywh2xyxy

    (table,) = session(path)(x=image).values()
    score = float(np.sort(table[0, 4:11].max(0))[-40:-38].mean())
    # Its Fast NMS also lets suppressed boxes suppress, so this compares what precedes that.
    (rows,) = non_max_suppression(torch.tensor(table), score, 1.0, nc=7, rotated=True)
    model = onnxpost.attach(path, score=score, nms="none")
    assert read_recipe(model).head.name == "yolov8-obb"
    found = session(model)(x=image)
    assert_equal(found, xywh2xyxy(rows[:, :4]), rows[:, 4], rows[:, 5])
    np.testing.assert_allclose(found["angles"][0, : len(rows)], rows[:, 6], atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Detect", "yolov10"),
        ("Segment", "yolov10-seg"),
        ("Pose", "yolov10-pose"),
        ("OBB", "yolov10-obb"),
    ],
)
def test_ultralytics_end_to_end(tmp_path, kind, name):
    path, image = exported_head(tmp_path, kind, end2end=True)
    rows = next(iter(session(path)(x=image).values()))[0]
    score = float(rows[20:22, 4].mean())
    model, rows = onnxpost.attach(path, score=score), rows[rows[:, 4] > score]
    head = read_recipe(model).head
    assert (head.name, head.num_classes) == (name, 7)
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    boxes = np.hstack([centres - halves, centres + halves]) if kind == "OBB" else rows[:, :4]
    assert_equal(session(model)(x=image), boxes, rows[:, 4], rows[:, 5])


def test_opencv_yunet(zoo):
    cv2 = pytest.importorskip("cv2")
    path = zoo / "models" / "yunet_dynamic.onnx"
    pixels = cv2.resize(cv2.imread(str(zoo / "images" / "faces.jpg")), (800, 544))
    _, rows = cv2.FaceDetectorYN.create(str(path), "", (800, 544), 0.9, 0.3).detect(pixels)
    found = session(onnxpost.attach(path))(input=floats(pixels).transpose(2, 0, 1)[None])
    corners = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
    assert_equal(found, corners, rows[:, 14], rows[:, 0] * 0, least=45, atol=0.01)
    landmarks = found["keypoints"][0, : len(rows)].reshape(-1, 10)
    np.testing.assert_allclose(landmarks, rows[:, 4:14], atol=0.01)


def test_yunets_grids_at_sizes_that_its_pooling_rounds_down(zoo):
    bare = examine(onnx.load(zoo / "models" / "yunet_dynamic.onnx"))
    for size in [(322, 319), (96, 165)]:
        tensors = bare.probe({"input": np.zeros((1, 3, *size), np.float32)})
        counts = [tensors[f"bbox_{stride}"].shape[1] for stride in (8, 16, 32)]
        assert [len(level) for level in prior_levels(bare.recognition.head, size)] == counts
