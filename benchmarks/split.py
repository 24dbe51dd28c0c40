"""From yolov8n's six int8 maps to detections in a 1080p frame, against NumPy with OpenCV's NMS."""

import math
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

import onnxpost
from benchmarks.by_hand import sigmoid, softmax
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from onnxpost.model.runtime import Tensors
from onnxpost.spec.options import Options

FRAME, STRIDES, SCORE, IOU = (1080, 1920), (8, 16, 32), 0.25, 0.7
_BINS = np.arange(16, dtype=np.float32)
_CENTRES = {
    stride: (np.indices((640 // stride,) * 2, np.float32)[::-1].reshape(2, -1).T + 0.5) * stride
    for stride in STRIDES
}
_START, _LIMITS = np.float32([0, 140] * 2), np.float32(FRAME[::-1] * 2)

Map = tuple[np.ndarray, np.float32, int]  # a view [channels, cells], its scale and zero point
Found = tuple[np.ndarray, ...]


def converting_first(maps: list[Map]) -> Found:
    """As the vendors' examples do, but with the boxes decoded only where a score passes."""
    real = [(values.astype(np.float32) - zero) * scale for values, scale, zero in maps]
    parts = []
    for codes, logits, stride in zip(real[::2], real[1::2], STRIDES, strict=True):
        cells = np.flatnonzero(logits.max(0) > math.log(SCORE / (1 - SCORE)))
        own = logits[:, cells]
        parts.append((codes[:, cells].T, own.max(0), own.argmax(0), *_priors(stride, cells)))
    return _suppressed(parts)


def thresholding_first(maps: list[Map]) -> Found:
    """Compares integers, and converts only the boxes and best scores that pass."""
    parts = []
    for (codes, step, base), (logits, scale, zero), stride in zip(
        maps[::2], maps[1::2], STRIDES, strict=True
    ):
        best = logits.max(0)
        cells = np.flatnonzero(best > math.floor(math.log(SCORE / (1 - SCORE)) / scale + zero))
        if len(cells):
            sides = (codes[:, cells].T.astype(np.float32) - base) * step
            top = (best[cells].astype(np.float32) - zero) * scale
            parts.append((sides, top, logits[:, cells].argmax(0), *_priors(stride, cells)))
    return _suppressed(parts) if parts else ((),)


def _priors(stride: int, cells: np.ndarray) -> Found:
    return _CENTRES[stride][cells], np.full((len(cells), 1), stride, np.float32)


def _suppressed(parts: list[Found]) -> Found:
    codes, logits, labels, centres, strides = map(np.concatenate, zip(*parts, strict=True))
    sides, scores = softmax(codes.reshape(-1, 4, 16)) @ _BINS * strides, sigmoid(logits)
    rectangles = np.hstack([centres - sides[:, :2], sides[:, :2] + sides[:, 2:]])
    kept = np.asarray(cv2.dnn.NMSBoxesBatched(rectangles, scores, labels, 0, IOU), int)[:300]
    boxes = rectangles[kept]
    boxes[:, 2:] += boxes[:, :2]
    return ((boxes - _START) * 3).clip(0, _LIMITS), scores[kept], labels[kept]


def quantised(outputs: list[list[np.ndarray]], names: list[str], last: bool) -> list[tuple]:
    """For each photo, our feeds and their maps, with one range for each tensor over all photos."""
    lows = np.min([[x.min(initial=0) for x in each] for each in outputs], 0)
    highs = np.max([[x.max(initial=0) for x in each] for each in outputs], 0)
    scales, inputs = (highs - lows) / np.float32(255), []
    for each in outputs:
        feeds: Tensors = {"frame_size": np.array(FRAME)}
        maps = []
        for name, x, low, scale in zip(names, each, lows, scales, strict=True):
            zero = round(-128 - low / scale)
            x = (np.rint(x / scale) + zero).clip(-128, 127).astype(np.int8)
            feeds[name] = x = x.transpose(0, 2, 3, 1).copy() if last else x
            feeds[f"{name}_scale"] = np.array(scale)
            feeds[f"{name}_zero_point"] = np.array(zero, np.int8)
            table = x.reshape(-1, x.shape[3]).T if last else x.reshape(x.shape[1], -1)
            maps.append((table, scale, zero))
        inputs.append((feeds, {k: v for k, v in feeds.items() if k != "frame_size"}, maps))
    return inputs


def main() -> None:
    split = partial(onnxpost.split, zoo() / "models" / "yolov8n.onnx", inputs="int8", verify=False)
    network = split().network
    outputs = [*map(runner(network), photo_feeds(network, Options(), photos()[::5]))]
    table = []
    for last in (False, True):
        inputs = quantised(outputs, [value.name for value in network.graph.output], last)
        any_size, one_size = (
            runner(split(channels_last=last, frame=frame).post) for frame in (None, FRAME)
        )
        takers: list[Callable] = [any_size, one_size, converting_first, thresholding_first]
        contenders = {
            str(at): lambda each, run=run, at=at: run(each[min(at, 2)])
            for at, run in enumerate(takers)
        }
        for _, feeds, maps in inputs:  # ours alone drops the boxes that lie in the padding
            theirs = thresholding_first(maps)[0]
            shown = sum(box[3] > box[1] for box in theirs)
            assert abs(one_size(feeds)[3][0] - shown) <= 1, "the contenders disagree"
        times = [float(np.median(ms)) for ms in in_turns(contenders, inputs, 5).values()]
        for ours, frames in zip(times, ("`frame_size`", "`--frame`"), strict=False):
            speeds = [f"{theirs:.3g} ms, {theirs / ours:.2f}×" for theirs in times[2:]]
            table.append(["last" if last else "first", frames, ours, *speeds])
    print_table(["Channels", "Frames", "Ours, ms", "Converting first", "Thresholding first"], table)


if __name__ == "__main__":
    main()
