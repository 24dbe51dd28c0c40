"""RoIAlign, RoIPool, pyramid levels and pasting: graph, reference, and values worked by hand."""

import numpy as np
import pytest

from onnxpost import OnnxpostError
from onnxpost.graphs import masks as paste
from onnxpost.graphs.two_stage import roi
from onnxpost.reference import masks as reference_paste
from onnxpost.reference.two_stage import roi as reference_roi
from tests.support.helpers import OPSETS, evaluate, floats

SOME_OPSETS = sorted({11, 13, 15, 16, 18, 21, 22, OPSETS[-1]} & {*OPSETS})
STRIDES = [4, 8, 16]
RAMP = floats(np.arange(25)).reshape(1, 1, 5, 5)


def pyramid(seed=0, channels=3):
    """Maps of two images, and regions of every kind: tiny, huge, empty, off the map."""
    rng = np.random.default_rng(seed)
    maps = [floats(rng.normal(size=(2, channels, 160 // s, 224 // s))) for s in STRIDES]
    starts = rng.uniform(-30, 200, (40, 2))
    boxes = np.hstack([starts, starts + 2 ** rng.uniform(-1, 8.5, (40, 2))])
    special = [[0, 0, 224, 160], [10, 10, 10, 10], [500, 500, 600, 600], [-90, -90, -50, -50]]
    return maps, floats(np.vstack([boxes, special])), rng.integers(2, size=44)


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("kernel", ["auto", "matmul"])
@pytest.mark.parametrize(
    ("aligned", "expected"), [(False, [9, 10, 14, 15]), (True, [6, 7, 11, 12])]
)
def test_roi_align_on_a_ramp(opset, kernel, aligned, expected):
    pooled = evaluate(
        lambda cells, box: roi.roi_align(cells, box, 1, 2, aligned=aligned, kernel=kernel),
        RAMP,
        floats([[1, 1, 3, 3]]),
        opset=opset,
    )
    np.testing.assert_allclose(pooled.ravel(), expected, 1e-6)


@pytest.mark.parametrize("opset", SOME_OPSETS)
@pytest.mark.parametrize("kernel", ["auto", "matmul"])
@pytest.mark.parametrize(("aligned", "samples"), [(False, 2), (True, 0), (False, 0), (True, 3)])
def test_roi_align_on_a_pyramid(opset, kernel, aligned, samples):
    maps, boxes, images = pyramid()
    settings = {"strides": STRIDES, "bins": (3, 5), "samples": samples, "aligned": aligned}
    pooled = evaluate(
        lambda b, i, *m: roi.roi_align(m, b, images=i, kernel=kernel, **settings),
        *(boxes, images, *maps),
        opset=opset,
        dynamic=1,
    )
    assert set(reference_roi.roi_levels(boxes, STRIDES)) == {0, 1, 2}
    expected = reference_roi.roi_align(maps, boxes, images=images, **settings)
    np.testing.assert_allclose(pooled, expected, atol=2e-5)


@pytest.mark.parametrize("opset", SOME_OPSETS)
def test_roi_pool(opset):
    maps, boxes, images = pyramid()
    pooled = evaluate(
        lambda b, i, *m: roi.roi_pool(m, b, STRIDES, (3, 5), i),
        *(boxes, images, *maps),
        opset=opset,
        dynamic=1,
    )
    np.testing.assert_array_equal(
        pooled, reference_roi.roi_pool(maps, boxes, STRIDES, (3, 5), images)
    )
    box = floats([[0, 0, 3, 3]])
    for cells, expected in ((np.ones_like(RAMP), [1] * 4), (RAMP, [6, 8, 16, 18])):
        pooled = evaluate(lambda c, b: roi.roi_pool(c, b, 1, 2), cells, box, opset=opset)
        assert pooled.ravel().tolist() == expected


POOLS = {
    "native": lambda maps, boxes: roi.roi_align(maps, boxes, STRIDES, kernel="native"),
    "matmul": lambda maps, boxes: roi.roi_align(maps, boxes, STRIDES, kernel="matmul"),
    "adaptive": lambda maps, boxes: roi.roi_align(maps, boxes, STRIDES, 7, 0, kernel="matmul"),
    "max": lambda maps, boxes: roi.roi_pool(maps, boxes, STRIDES),
}


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_no_regions_and_wild_ones(pool):
    maps, boxes, _ = pyramid()

    def run(regions):
        return evaluate(lambda b, *m: pool(m, b), floats(regions), *maps, dynamic=1)

    assert run(boxes[:0]).shape == (0, 3, 7, 7)
    wild = [[np.nan, 0, 9, 9], [0, 0, np.inf, 9], [-3e38, -3e38, 3e38, 3e38], [50, 50, 9, 9]]
    pooled = run([*wild, boxes[-4]])
    assert np.isfinite(pooled).all()
    np.testing.assert_allclose(pooled[-1], run(boxes[-4:-3])[0], atol=1e-6)


def test_levels_change_exactly_at_the_canonical_sizes():
    sides = floats([0, 1, 111.9, 112, 223.9, 224, 447.9, 448, 5000])
    boxes, strides = floats([[10, 20, 10 + s, 20 + s] for s in sides]), [4, 8, 16, 32]
    expected = [0, 0, 0, 1, 1, 2, 2, 3, 3]
    assert evaluate(lambda b: roi.roi_levels(b, strides), boxes).tolist() == expected
    assert reference_roi.roi_levels(boxes, strides).tolist() == expected


def test_bad_pooling_arguments_are_named():
    with pytest.raises(OnnxpostError, match="aligned from 16"):
        evaluate(
            lambda c, b: roi.roi_align(c, b, 1, aligned=True, kernel="native"),
            *(RAMP, floats([[0, 0, 1, 1]])),
            opset=15,
        )
    with pytest.raises(OnnxpostError, match="a stride for each"):
        evaluate(lambda c, b: roi.roi_pool(c, b, [4, 8]), RAMP, floats([[0, 0, 1, 1]]))


def small_masks():
    rng = np.random.default_rng(0)
    starts = rng.uniform(-10, 60, (3, 6, 2))
    boxes = np.dstack([starts, starts + 2 ** rng.uniform(-1, 6, starts.shape)])
    boxes[0, :3] = [[0, 0, 70, 50], [200, 200, 300, 300], [9, 9, 9, 9]]
    return floats(rng.random((3, 6, 7, 5))), floats(boxes)


@pytest.mark.parametrize("opset", [11, 17, OPSETS[-1]])
@pytest.mark.parametrize("style", ["torchvision", "detectron2"])
@pytest.mark.parametrize(
    ("count", "threshold"), [([5, 0, 3], 0.5), ([6, 6, 6], 0.1), ([0] * 3, 0.5)]
)
def test_pasting(opset, style, count, threshold):
    arguments = *small_masks(), np.array(count, np.int32)
    pasted = evaluate(
        lambda *given: paste.paste_masks(*given, (50, 70), style, threshold),
        *arguments,
        opset=opset,
        dynamic=1,
    )
    expected = reference_paste.paste_masks(*arguments, (50, 70), style, threshold)
    assert expected.any() == any(count)
    np.testing.assert_array_equal(pasted, expected, strict=True)


def test_a_full_mask_fills_its_box():
    arguments = np.ones((1, 1, 28, 28), np.float32), floats([[[2, 3, 8, 5]]]), np.array([1])
    pasted = evaluate(lambda *given: paste.paste_masks(*given, (9, 10), "detectron2"), *arguments)
    assert pasted.sum() == pasted[0, 0, 3:5, 2:8].sum() == 12


@pytest.mark.parametrize("channels", [1, 3])
def test_each_mask_is_that_of_its_class(channels):
    logits, labels = floats(np.arange(2 * channels)).reshape(2, -1, 1, 1), np.array([2, 0])
    expected = 1 / (1 + np.exp(-floats([2, 3] if channels == 3 else [0, 1])))
    for masks in (
        evaluate(paste.class_masks, logits, labels),
        reference_paste.class_masks(logits, labels),
    ):
        np.testing.assert_allclose(masks.ravel(), expected, 1e-6)
