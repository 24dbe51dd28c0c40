"""The two files of `split`, run as an app runs them, find what the single file finds."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost.errors import OnnxpostError, VerificationError
from onnxpost.graphs import ops
from onnxpost.heads.families import HEADS
from onnxpost.model.interface import dtype_of
from onnxpost.model.structure import declared_shape, metadata_of
from onnxpost.model.tensors import Watcher
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import NAMES_KEY, read_recipe
from tests.rewrite.restoring.forms import FORMS, KNOWN, with_nms
from tests.support import labelled, owners
from tests.support.fusable import (
    CLASSES,
    DYNAMIC,
    Net,
    _decoded,
    anchor_head,
    distribution_head,
    end_to_end_head,
    however_small,  # noqa: F401
    prior_head,
    silu,
)
from tests.support.helpers import SHAPES, assert_same_detections, boxes_detector, session

PREPARED = {"fit": "letterbox", **KNOWN}


def as_an_npu(tensors, inputs="float", channels_last=False):
    """The feeds of a post-processing, and the real values that they stand for."""
    feeds, real = {}, dict(tensors)
    for name, x in tensors.items():
        if inputs != "float":
            limits, scale = np.iinfo(inputs), np.float32(np.ptp(np.append(x, 0)) / 255)
            zero = np.rint(limits.min - min(x.min(), 0) / scale)
            x = (np.rint(x / scale) + zero).clip(limits.min, limits.max).astype(inputs)
            real[name] = (x.astype(np.float32) - zero) * scale
            feeds |= {
                f"{name}_scale": np.array(scale),
                f"{name}_zero_point": np.array(zero, inputs),
            }
        feeds[name] = x.transpose(0, 2, 3, 1).copy() if channels_last and x.ndim == 4 else x
    return feeds, real


def after(model, tensors):
    """The model with these inner tensors fed, in place of the nodes that make them."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for node in model.graph.node:
        if node.output[0] in tensors:
            value = onnx.numpy_helper.from_array(tensors[node.output[0]])
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=value))
    return model


def like_the_single_file(detector, inputs="float", channels_last=False, cut="layers", **options):
    """On a frame of noise that needs scaling and padding."""
    options, form = PREPARED | options, {"inputs": inputs, "channels_last": channels_last}
    halves = onnxpost.split(detector, cut=cut, **form, **options)
    for half in (halves.network, halves.post):
        onnx.checker.check_model(half, full_check=True)
    (image,), size = halves.network.graph.input, options.get("frame", (150, 130))
    batch = options.get("batch", 1)
    frames = np.random.default_rng(1).integers(0, 256, (batch, *size, 3), np.uint8)
    single = onnxpost.attach(detector, preprocess=True, verify=False, **options)
    name = read_recipe(single).spliced_name(image.name)
    pixels = Watcher(single, [name])({"image": frames})[name]
    feeds, real = as_an_npu(session(halves.network)(**{image.name: pixels}), **form)
    sizes = {} if "frame" in options else {"frame_size": np.array(size)}
    found = session(halves.post)(**feeds, **sizes)
    wanted = session(after(single, real))(image=frames)
    assert list(found) == list(wanted)
    assert_same_detections(found, wanted, atol=1e-3)
    return halves


def whole_maps(post):
    """The operators of the detector that still run for every anchor."""
    return [node.op_type for node in post.graph.node if not node.name.startswith("onnxpost/")]


@pytest.mark.parametrize(
    ("make", "head", "form"),
    [
        (distribution_head, "yolov8", {"inputs": "int8"}),
        (lambda net: distribution_head(net, joined=True), "yolov8", {"channels_last": True}),
        (distribution_head, "yolov8", {"inputs": "uint8", "channels_last": True, "score": 0.1}),
        (anchor_head, "yolov5", {"inputs": "uint8", "nms": "soft-gaussian", "frame": (90, 200)}),
        (prior_head, "boxes", {"inputs": "int8", "channels_last": True, "nms": "matrix"}),
        (end_to_end_head, "yolov10", {}),
    ],
)
def test_the_decoding_moves_into_the_post_processing(make, head, form):
    halves = like_the_single_file(make(Net(opset=11)), head=head, **form)
    assert whole_maps(halves.post) == []
    made_by = {node.output[0]: node.op_type for node in halves.network.graph.node}
    assert {made_by[value.name] for value in halves.network.graph.output} <= {"Conv", "Sub"}
    assert halves.network.opset_import[0].version == 11


@pytest.mark.parametrize(("kind", "width"), [("seg", 32), ("pose", 6), ("obb", 1)])
def test_masks_keypoints_and_angles(kind, width):
    net = Net()
    more = ops.concat([net.conv(x, width).reshape(1, width, -1) for x in net.maps], 2)
    outputs = {"output0": ops.concat([_decoded(net), ops.sigmoid(more)], 1)}
    outputs |= {"output1": silu(net.conv(net.maps[0], width))} if kind == "seg" else {}
    head = HEADS[f"yolov8-{kind}"].replace(num_classes=CLASSES)
    head = head.replace(keypoints=(2, 3)) if kind == "pose" else head
    halves = like_the_single_file(net.finish(**outputs), "int8", True, head=head, max_det=8)
    assert whole_maps(halves.post) == []


@pytest.mark.parametrize("moves_integers", [False, True])
def test_a_quantised_layer_keeps_its_rounding(moves_integers):
    net, op = Net(), lambda *arguments: net.graph.op(*arguments, *steps)
    steps = net.graph.constant(0.05), net.graph.constant(3, np.int8)
    rows = op("QuantizeLinear", net.conv(net.maps[0], 4 + CLASSES))
    rows = rows if moves_integers else op("DequantizeLinear", rows)
    rows = rows.transpose(0, 2, 3, 1).reshape(1, -1, 4 + CLASSES)
    start, size, logits = ops.split(
        op("DequantizeLinear", rows) if moves_integers else rows, [2, 2, CLASSES]
    )
    corners = ops.concat([start * 9 + 30, start * 9 + ops.exp(size) + 40], 2)
    detector = net.finish(corners=corners, classes=ops.sigmoid(logits))
    (end,) = like_the_single_file(detector, head="boxes").network.graph.output
    assert dtype_of(end) == (np.int8 if moves_integers else np.float32)


def test_a_prompt_stays_with_the_network_and_a_size_becomes_a_constant():
    net = Net()
    text = net.graph.input("text", [1, CLASSES, 8])
    extent = net.graph.input("orig_target_sizes", [1, 2], np.int64).astype(np.float32)
    features, codes = (net.conv(net.maps[0], n).reshape(1, n, -1) for n in (8, 2))
    start = ops.sigmoid(codes).transpose(0, 2, 1) * extent
    scores = ops.sigmoid(text @ features).transpose(0, 2, 1)
    detector = net.finish(corners=ops.concat([start, start + 9], 2), classes=scores)
    halves = onnxpost.split(detector, head="boxes", inputs="int8", frame=(64, 96), **PREPARED)
    assert [value.name for value in halves.network.graph.input] == ["images", "text"]
    ports = tuple(value.name for value in halves.network.graph.output)
    assert all(value.name.startswith(ports) for value in halves.post.graph.input)


def test_a_dynamic_export_gets_one_shape_and_may_get_a_batch():
    detector = distribution_head(Net(DYNAMIC))
    halves = like_the_single_file(detector, "int8", head="yolov8", size=(96, 64), batch=2)
    assert declared_shape(halves.network.graph.input[0]) == (2, 3, 96, 64)


def test_a_portable_post_processing_has_no_control_flow():
    post = like_the_single_file(
        onnx.load(SHAPES), "int8", portable=True, top_k=64, frame=(150, 130), score=0.001
    ).post
    assert not {node.op_type for node in post.graph.node} & {"If", "Loop", "NonZero"}
    assert "frame_size" in str(onnxpost.split(SHAPES, portable=True, top_k=64).post.graph.input)


def test_only_the_nms_is_removed(tmp_path, cli):
    onnx.save(old := with_nms(*FORMS["filtered, with class offsets"][:2]), tmp_path / "old.onnx")
    result = cli(
        "split", tmp_path / "old.onnx", "--network", tmp_path / "n.onnx", "--cut", "decoded"
    )
    assert (result.status, "Swap verified" in result.out) == (0, True)
    assert {path.name for path in tmp_path.iterdir()} == {"old.onnx", "n.onnx"}
    bare = onnx.load(tmp_path / "n.onnx")
    assert "NonMaxSuppression" not in {node.op_type for node in bare.graph.node}
    assert metadata_of(bare) == metadata_of(old)
    assert [525 in declared_shape(value) for value in bare.graph.output] == [True, True]


def test_the_original_layout_gives_what_the_old_model_gave():
    old = with_nms(*FORMS["filtered, with class offsets"][:2])
    halves = onnxpost.split(old, layout="original", **KNOWN)
    pixels = generate_scene(3).image.transpose(2, 0, 1)[None] / np.float32(255)
    wanted = session(old)(images=pixels)["out"]
    found = session(halves.post)(**session(halves.network)(images=pixels))["out"]
    assert wanted.any()
    np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_a_guessed_preparation_is_refused_unless_only_the_network_is_wanted(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpost.heads.facts.FEWEST_LAYERS", 8)  # so that it is no stand-in
    old = with_nms(*FORMS["filtered, with class offsets"][:2])
    with pytest.raises(OnnxpostError, match=r"nothing shows its .*--fit"):
        onnxpost.split(old)
    assert onnxpost.split(old, tmp_path / "n.onnx", verify=False).post is None


def test_outputs_with_the_names_of_ours_are_renamed_in_both_files():
    halves = onnxpost.split(prior_head(Net()), head="boxes", cut="decoded", **PREPARED)
    names = [value.name for value in halves.network.graph.output]
    assert names == ["raw_boxes", "raw_scores"]
    assert [value.name for value in halves.post.graph.input] == [*names, "frame_size"]


def test_channels_last_leaves_a_tensor_that_is_no_map_as_it_is():
    halves = like_the_single_file(SHAPES, channels_last=True, cut="decoded")
    assert halves.post.graph.input[0].name == "output0"


def test_the_commands_take_the_pair(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = [owners.shapes_script(photo) for photo in owners.scene_photos(3)]
    owners.write_csv(tmp_path / "own.csv", photos)
    pair = ["post.onnx", "--network", "n.onnx"]
    flags = "--inputs int8 --frame 128,160 --expect own.csv --images ."
    result = cli("split", SHAPES, "-o", *pair, *flags.split())
    assert "Resize the frame to 160 wide and 128 high" in result.out
    assert (
        "at x 0, y 16 of a canvas 160 wide and 160 high, filled with RGB 114,114,114" in result.out
    )
    assert "subtract 0,0,0 and divide by 255,255,255" in result.out
    (image,) = json.loads(cli("run", *pair, "0.png", "--json").out)["images"]
    boxes = sorted(each["box"] for each in image["detections"])
    np.testing.assert_allclose(
        boxes, sorted(photos[0].boxes.clip(0, [160, 128] * 2).tolist()), atol=2
    )
    labelled.write_coco(tmp_path / "labels.json", labelled.write_scenes(tmp_path / "set", 4))
    measured = cli("eval", *pair, "--images", "set/images", "--labels", "labels.json", "--json")
    assert json.loads(measured.out)["AP50"] > 0.8
    assert cli("verify", SHAPES, "post.onnx").status == 0
    assert json.loads(metadata_of(onnx.load("post.onnx"))[NAMES_KEY])[1] == "square"

    again = onnxpost.split(SHAPES, options="post.onnx", verify=False).recipe
    assert (again.split.inputs, again.options.frame) == ("int8", (128, 160))

    onnxpost.split(SHAPES, "other.onnx", head="yolov8", size=(96, 96), verify=False)
    for words, advice in [
        ("run post.onnx 0.png", "take that with --network"),
        ("run post.onnx 0.png --network other.onnx", "give the network that `split` wrote"),
        ("run n.onnx 0.png --network post.onnx", "--network is for a post-processing"),
        ("split n.onnx --network folder/", "names a folder"),
        ("attach post.onnx -o again.onnx", "with `split`"),
    ]:
        result = cli(*words.split())
        assert (result.status, advice in result.err) == (2, True), result.err


def test_a_frame_of_no_size_does_not_divide_by_zero():
    halves = onnxpost.split(SHAPES, verify=False)
    pixels = generate_scene(0).image.transpose(2, 0, 1)[None] / np.float32(255)
    tensors = session(halves.network)(images=pixels)
    assert session(halves.post)(**tensors, frame_size=np.array([0, 0]))["boxes"].max() <= 1


def test_a_wrong_post_processing_is_not_written(tmp_path, monkeypatch):
    detector = distribution_head(Net())
    monkeypatch.setattr(ops, "softmax", ops.sigmoid)
    with pytest.raises(VerificationError):
        onnxpost.split(detector, tmp_path / "n", tmp_path / "p", head="yolov8", **PREPARED)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuse": True}, "--fuse is not for `split`"),
        ({"pixels": "nv12"}, "--pixels is not for `split`"),
        ({"fit": "tight"}, "an NPU takes one shape"),
        ({"batch": "any"}, "an NPU takes one shape"),
        ({"layout": "ultralytics"}, "runs one file"),
        ({"inputs": "int4"}, "'float', 'int8' or 'uint8'"),
        ({"network": "same.onnx", "output": "same.onnx"}, "named for two files"),
        ({"cut": "decoded", "inputs": "int8"}, "would round to nothing"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(OnnxpostError, match=message):
        onnxpost.split(SHAPES, **options)


def test_a_model_without_layers_cannot_be_cut_after_them(tmp_path):
    with pytest.raises(OnnxpostError, match="use --cut decoded"):
        onnxpost.split(boxes_detector(), tmp_path / "n.onnx", head="boxes")
