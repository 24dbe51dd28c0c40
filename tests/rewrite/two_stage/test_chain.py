"""`chain`, on tiny untrained parts. Each call verifies its result against the reference."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

import onnxpost
from onnxpost import OnnxpostError, VerificationError
from onnxpost.model.structure import all_nodes, opset_of
from onnxpost.rewrite.splicing.outputs import stamp
from onnxpost.rewrite.two_stage import build
from onnxpost.spec.recipe import read_recipe
from onnxpost.spec.style import STYLES, load_style
from tests.support.helpers import OPSETS, assert_same_detections, floats, session
from tests.support.parts import backbone, box_head, mask_head

SIZE = (96, 128)
IMAGES = floats(np.random.default_rng(0).normal(size=(7, 3, *SIZE)))


def small(name="torchvision", **tables):
    style = STYLES[name]
    tables["proposals"] = {"top_k": 30, "count": 40} | tables.get("proposals", {})
    changes = {key: getattr(style, key).replace(**value) for key, value in tables.items()}
    return style.replace(**changes, defaults=style.defaults | {"max_det": 20})


def chain(first=None, *heads, style=None, **options):
    first = first or backbone()
    helper.set_model_props(first, {"imgsz": str(list(SIZE))})
    model = onnxpost.chain(first, *heads or [box_head()], style=style or small(), **options)
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.fixture(scope="module")
def expected():
    return session(chain(backbone(), box_head(), mask_head()))(image=IMAGES)


def assert_as_usual(model, expected, batch=7):
    found = session(model)(image=IMAGES[:batch])
    assert_same_detections(found, {name: rows[:batch] for name, rows in expected.items()}, 1e-3)
    if "masks" in found:
        assert expected["masks"].any()
        assert (found["masks"] != expected["masks"][:batch]).mean() < 1e-5


@pytest.mark.parametrize("opsets", [(11, 11, 11), (13, 18, 11), (12, 21, 16), (OPSETS[-1], 17, 13)])
def test_parts_at_different_opsets(opsets, expected):
    model = chain(
        *(part(opset) for part, opset in zip((backbone, box_head, mask_head), opsets, strict=True))
    )
    assert opset_of(model) == max(opsets)
    assert_as_usual(model, expected)


def test_parts_below_the_oldest_opset(expected):
    parts = [backbone(11), box_head(11), mask_head(11)]
    for part in parts:
        part.opset_import[0].version, part.ir_version = 9, 4
    assert_as_usual(chain(*parts), expected)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("frozen", [False, True])
def test_fixed_shapes(batch, frozen, expected):
    head = box_head(shape=(7, 8, 7, 7), frozen=frozen)
    model = chain(backbone(shape=(batch, 3, *SIZE)), head, mask_head(shape=(1, 8, 14, 14)))
    assert_as_usual(model, expected, batch)
    assert frozen == any(n.op_type == "Loop" and "box_head" in n.name for n in all_nodes(model))


def test_each_image_is_as_when_alone_and_some_have_nothing(expected):
    run, images = (
        session(chain(backbone(), box_head(), mask_head(), verify=False)),
        IMAGES[:3].copy(),
    )
    images[1] = np.nan
    found = run(image=images)
    assert found["count"][1] == 0 and not found["masks"][1].any()
    for index in (0, 2):
        alone = run(image=images[index, None])
        assert_same_detections({name: rows[index, None] for name, rows in found.items()}, alone)
        np.testing.assert_array_equal(found["masks"][index], alone["masks"][0])
    assert run(image=images[1:2])["masks"].shape == (1, 0, *SIZE)


@pytest.mark.parametrize(
    "head",
    [box_head(last="Softmax"), box_head(shape=(3, 8, 7, 7), last="Softmax", frozen=True)],
    ids=["dynamic", "frozen"],
)
def test_a_softmax_is_not_applied_twice(head, expected):
    assert_as_usual(chain(backbone(), head), expected)


def test_outputs_in_any_order(expected):
    first, head = backbone(), box_head()
    first.graph.output.reverse()
    head.graph.output.reverse()
    assert_as_usual(chain(first, head), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"nms": "soft-gaussian", "tunable": True},
        {"nms": "soft-linear", "multi_label": False, "classes": [2, 4], "layout": "flat"},
        {"nms": "matrix", "agnostic": True, "top_k": 15, "layout": "efficientnms"},
        {"nms": "none", "score": 0.9, "preprocess": True, "fit": "tight"},
        {"score": 0, "tunable": True, "preprocess": True, "pixels": "bgr", "fit": "letterbox"},
    ],
    ids=str,
)
def test_the_options_of_attach(options):
    recipe = read_recipe(chain(backbone(), box_head(), mask_head(), **options))
    assert recipe.options == recipe.options.replace(**options)
    assert (recipe.head.name, recipe.head.num_classes) == ("torchvision", 5)


@pytest.mark.parametrize("opset", [11, 16, OPSETS[-1]])
def test_detectron2(opset):
    parts = backbone(opset), box_head(opset, widths=(5, 16)), mask_head(opset, classes=4)
    labels = session(chain(*parts, style=small("detectron2")))(image=IMAGES)["labels"]
    assert 0 in labels and 4 not in labels


def test_one_map_with_roi_pool_two_channel_objectness_and_one_box_for_all():
    style = small(proposals={"background": "first-half"}, regions={"pool": "max"})
    head = box_head(shape=("R", 8, 6, 4), widths=(5, 4), dtype=np.float16)
    model = chain(backbone(rpn=(30, 60), strides=[16]), head, mask_head(classes=1), style=style)
    assert read_recipe(model).chain.style.anchors.sizes == ((32, 64, 128, 256, 512),)


def test_a_map_beyond_the_pyramid_is_left_to_the_rpn():
    found = read_recipe(chain(backbone(maps=5))).chain
    assert (found.feature_strides, found.rpn_strides) == ((4, 8, 16, 32), (4, 8, 16, 32, 64))


@pytest.mark.parametrize("preprocess", [False, True])
def test_fast_rcnn_takes_its_proposals(preprocess):
    run = session(chain(backbone(rpn=()), box_head(), mask_head(), preprocess=preprocess))
    image = np.uint8(IMAGES[:2].transpose(0, 2, 3, 1) > 0) * 255 if preprocess else IMAGES[:2]
    given = floats([[[9, 9, 60, 50], [0] * 4], [[np.nan, 0, 9, 9], [30, 30, 20, 40]]])
    count = run(image=image, proposals=given)["count"]
    assert count[0] > 0 == count[1]
    assert run(image=image, proposals=given[:, :0])["count"].tolist() == [0, 0]


def test_maps_of_equal_shape_must_be_named():
    first, head = backbone(channels=12), box_head(shape=("R", 12, 7, 7))
    with pytest.raises(OnnxpostError, match=r"any of f0 .*d0 .*--outputs"):
        chain(first, head)
    model = chain(first, head, outputs=[value.name for value in first.graph.output])
    assert read_recipe(model).chain.deltas == ("d0", "d1", "d2", "d3", "d4")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((backbone(), box_head(shape=("R", 9, 7, 7))), r"\[R, 9, 7, 7\].*f0 \[1, 8, 24, 32\]"),
        ((backbone(), box_head(widths=(5, 16))), r"\[R, 5\] and \[R, 16\].*--style detectron2"),
        ((backbone(), box_head(widths=(5, 7))), r"\[R, 5\] and \[R, 7\]"),
        ((backbone(), box_head(widths=(16, 4), names=("deltas", "x"))), "logits first"),
        ((backbone(), box_head(), mask_head(classes=3)), r"\[R, 3, 28, 28\].*\[R, 5\]"),
        (
            (backbone(), box_head(), mask_head(shape=("R", 4, 14, 14))),
            r"\[R, 4, 14, 14\].*\[R, 8, 7",
        ),
        ((backbone(rpn=(9, 36)), box_head()), r"d0 \[1, 36, 24, 32\].*\[B, 12, h, w\]"),
        ((backbone(rpn=(3, 11)), box_head()), r"o0 \[1, 3, 24, 32\], d0 \[1, 11, 24, 32\]"),
        ((backbone(rpn=(6, 12)), box_head()), "set background"),
        ((backbone(), box_head(last="Sigmoid")), "box head ends in a Sigmoid"),
        ((backbone(strides=(16,)), box_head()), "RPN has 1 level, .* anchors for 5"),
        ((box_head(), backbone()), "in the order backbone"),
        ((backbone(), backbone()), "in the order backbone"),
        ((backbone(), mask_head(), box_head()), r"box head gives \[R, 5, 28, 28\]"),
    ],
)
def test_parts_that_do_not_fit(parts, message):
    with pytest.raises(OnnxpostError, match=message):
        chain(*parts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuse": True}, "--fuse is not for"),
        ({"standalone": True}, "--standalone is not for"),
        ({"static": True}, "--static is not for"),
        ({"portable": True, "top_k": 64}, "--portable is not for"),
        ({"top_k": 5, "top_k_per": "level"}, r"\[proposals\]"),
        ({"classes": [0]}, "from 1 to 4"),
        ({"layout": "ultralytics"}, "no place for these masks"),
    ],
)
def test_options_that_cannot_apply(options, message):
    with pytest.raises(OnnxpostError, match=message):
        chain(backbone(), box_head(), mask_head(), **options)


@pytest.mark.parametrize(
    ("changes", "stage"),
    [
        ({"anchors": {"rounded": False}}, "proposal"),
        ({"anchors": {"offset": 0.5}}, "proposal"),
        ({"proposals": {"iou": 0.65}}, "proposal"),
        ({"proposals": {"top_k": 5}}, "proposal"),
        ({"regions": {"aligned": True}}, "pooled wrongly"),
        ({"regions": {"canonical_size": 150}}, "pooled wrongly"),
        ({"boxes": {"weights": (10, 10, 5, 5.1)}}, "row"),
        ({"masks": {"paste": "detectron2"}}, "wrong pixels"),
        ({"masks": {"threshold": 0.51}}, "wrong pixels"),
        ({"score": 0.06}, "missing"),
        ({"iou": 0.45}, "row|missing"),
    ],
    ids=str,
)
def test_verification_catches_a_fault_in_any_stage(changes, stage, monkeypatch, tmp_path):
    def miswired(parts, recipe):
        if changes.keys() & {"score", "iou"}:
            wrong = recipe.replace(options=recipe.options.replace(**changes))
        else:
            wrong = recipe.replace(chain=recipe.chain.replace(style=small(**changes)))
        model = build.build(parts, wrong)
        stamp(model, model, recipe)
        return model

    monkeypatch.setattr("onnxpost.workflows.chain.build", miswired)
    with pytest.raises(VerificationError, match=stage):
        chain(backbone(), box_head(), mask_head(), output=tmp_path / "out.onnx", max_det=100)
    assert not any(tmp_path.iterdir())


def test_a_dynamically_quantised_head(tmp_path):
    head = box_head()
    for node in [node for node in head.graph.node if node.op_type == "Constant"]:
        head.graph.initializer.append(node.attribute[0].t)
        head.graph.initializer[-1].name = node.output[0]
        head.graph.node.remove(node)
    quantize_dynamic(head, tmp_path / "head.onnx")
    model = chain(backbone(), tmp_path / "head.onnx")
    assert "MatMulInteger" in {node.op_type for node in all_nodes(model)}


def test_every_pair_of_a_thousand_classes_is_a_candidate():
    """A table of pairs by classes would take 3 GB an image."""
    style = small(proposals={"top_k": 1000, "count": 500})
    model = chain(backbone(), box_head(widths=(1204, 4816)), style=style, score=0)
    assert session(model)(image=IMAGES[:1])["count"] == 20


def test_networks_that_find_nothing_are_still_verified():
    model = chain(backbone(), box_head(widths=(91, 364)), mask_head(classes=91), score=0.999)
    assert session(model)(image=IMAGES * 0)["count"].sum() == 0


def test_the_same_parts_give_the_same_bytes():
    first, second = (chain(verify=False).SerializeToString() for _ in range(2))
    assert first == second


def test_a_style_file_changes_only_what_it_names(tmp_path):
    path = tmp_path / "style.toml"
    text = 'extends = "detectron2"\r\n[proposals]\r\ncount = 300\r\n[defaults]\r\nscore = 0.5\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    style, base = load_style(path), STYLES["detectron2"]
    assert style == base.replace(
        proposals=base.proposals.replace(count=300), defaults=base.defaults | {"score": 0.5}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must begin with extends"),
        ("[anchors", "not TOML"),
        pytest.param("version = " + "9" * 5000, "not TOML", id="an endless number"),
        ('version = 2\nextends = "torchvision"', "upgrade onnxpost"),
        ('extends = "torchvision"\n[anchors]\nsize = 3', "anchors.size is not a known key"),
        ('extends = "torchvision"\n[proposals]\niou = 70', "proposals.iou is 70"),
        ('extends = "torchvision"\nstrides = [8, 4]', "fine to coarse"),
        ('extends = "torchvision"\n[defaults]\nscore = 5', r"\[defaults\]: score is 5"),
        (None, "Give torchvision or detectron2"),
    ],
)
def test_bad_style_files(text, message, tmp_path):
    if text is not None:
        (tmp_path / "style.toml").write_text(text)
    with pytest.raises(OnnxpostError, match=message):
        load_style(tmp_path / "style.toml")
