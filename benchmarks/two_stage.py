"""Everything outside the networks of Faster and Mask R-CNN, against torchvision. Needs torch.

On both sides the networks are replaced by the same recorded answers, so that only the steps
between them are timed: 256 channels, 91 classes, 100 detections.
"""

import ctypes
import io
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import paste_masks_in_image

import onnxpost
from benchmarks.harness import in_turns, print_table, runner
from onnxpost.graphs import Graph
from onnxpost.graphs.masks import paste_masks
from onnxpost.graphs.two_stage.roi import roi_align
from onnxpost.spec.style import STYLES

SIZE, CHANNELS, CLASSES, STRIDES = (800, 1088), 256, 91, (4, 8, 16, 32, 64)
rng = np.random.default_rng(0)


def noise(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


class Recorded(nn.Module):
    """A head that answers from tables. It reads one value of each region, so pooling must run."""

    def __init__(self, *tables: np.ndarray) -> None:
        super().__init__()
        self.tables = [torch.tensor(table) for table in tables]

    def forward(self, regions: Tensor) -> Tensor | list[Tensor]:
        nudge = regions[:, 0, 0, 0] * 1e-3
        answers = [t[: regions.shape[0]] + nudge.view(-1, *[1] * (t.ndim - 1)) for t in self.tables]
        return answers if len(answers) > 1 else answers[0]


class Given(nn.Module):
    def forward(self, _: object) -> object:
        return self.answer


class Between(nn.Module):
    """torchvision's Mask R-CNN from the backbone's maps on."""

    def __init__(
        self, proposals: int, box_head: nn.Module, mask_head: nn.Module | None = None
    ) -> None:
        super().__init__()
        backbone = Given()
        backbone.out_channels = CHANNELS
        self.model = MaskRCNN(
            backbone,
            rpn_head=Given(),
            rpn_post_nms_top_n_test=proposals,
            box_head=nn.Identity(),
            box_predictor=box_head,
            mask_head=nn.Identity(),
            mask_predictor=mask_head or nn.Identity(),
        )
        self.model.roi_heads.mask_predictor = mask_head

    def forward(self, images: Tensor, *maps: Tensor) -> list[Tensor]:
        model, features = self.model, {str(level): maps[level] for level in range(4)}
        model.rpn.head.answer = list(maps[4:9]), list(maps[9:])
        sizes = [images.shape[2:]]
        proposals, _ = model.rpn(ImageList(images, sizes), features | {"pool": maps[8]})
        found, _ = model.roi_heads(features, proposals, sizes)
        return list(model.transform.postprocess(found, sizes, sizes)[0].values())


def exported(
    module: nn.Module, feeds: dict[str, np.ndarray], **settings: object
) -> onnx.ModelProto:
    stream, example = io.BytesIO(), tuple(map(torch.tensor, feeds.values()))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            example,
            stream,
            input_names=[*feeds],
            opset_version=17,
            dynamo=False,
            **settings,
        )
    return onnx.load_model_from_string(stream.getvalue())


def peer(module: nn.Module, example: dict[str, np.ndarray]) -> Callable:
    """torchvision's export, which keeps only the inputs whose values it reads."""
    model = exported(module, example)
    run = runner(model)
    return lambda feeds: run({value.name: feeds[value.name] for value in model.graph.input})


def backbone_answers(size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Objectness is shifted so that the proposals come from all levels."""
    sides = [[-(-side // stride) for side in size] for stride in STRIDES]
    levels = [noise(1, 3, *side) + 0.4 * level for level, side in enumerate(sides)]
    # Even steps keep float32 sigmoids apart: torchvision would order equal ones otherwise, and
    # the recorded answers go by a region's place.
    ranked = np.sort(np.concatenate(levels, None))
    objectness = [np.float32((ranked.searchsorted(each) - len(ranked)) * 1e-4) for each in levels]
    return {
        "images": noise(1, 3, *size),
        **{f"features{i}": noise(1, CHANNELS, *side) for i, side in enumerate(sides[:4])},
        **{f"objectness{i}": each for i, each in enumerate(objectness)},
        **{f"deltas{i}": noise(1, 12, *side) * 0.2 for i, side in enumerate(sides)},
    }


def between_the_networks(size: tuple[int, int], proposals: int) -> list:
    feeds, graph, rows = backbone_answers(size), Graph(), []
    for name, array in feeds.items():
        given = graph.input(name, array.shape)
        if name != "images":
            graph.output(f"{name}_out", given)
    logits = noise(1000, CLASSES) * 1.5
    logits[:, 0] += 6
    heads = [Recorded(logits, noise(1000, 4 * CLASSES)), Recorded(noise(100, CLASSES, 28, 28))]
    parts = [
        exported(head, {"x": noise(2, CHANNELS, side, side)}, dynamic_axes={"x": {0: "regions"}})
        for head, side in zip(heads, (7, 14), strict=True)
    ]
    style = STYLES["torchvision"]
    style = style.replace(proposals=style.proposals.replace(count=proposals))
    for name, count in (("Faster R-CNN", 1), ("Mask R-CNN", 2)):
        model = onnxpost.chain(graph.to_model(), *parts[:count], style=style, verify=False)
        ours, theirs = runner(model), peer(Between(proposals, *heads[:count]), feeds)
        (boxes, _, labels, found, *_), (their_boxes, their_labels, *_) = ours(feeds), theirs(feeds)
        assert found[0] == 100 and (labels[0] == their_labels).all()
        np.testing.assert_allclose(boxes[0], their_boxes, atol=1e-2)
        case = f"{name}, {size[0]}×{size[1]}, {proposals} proposals"
        rows.append([case, *race(ours, theirs, [feeds] * 5, repeats=1)])
    return rows


def race(ours: Callable, theirs: Callable, inputs: Sequence, repeats: int = 3) -> list[float]:
    times = in_turns({"ours": ours, "theirs": theirs}, inputs, repeats)
    mine, other = (float(np.median(each)) for each in times.values())
    return [mine, other, other / mine]


def boxes_of(count: int, sides: tuple[float, float], size: tuple[int, int]) -> np.ndarray:
    lengths = np.exp(rng.uniform(*np.log(sides), (count, 1)) + rng.normal(0, 0.3, (count, 2)))
    lengths = np.minimum(lengths, size[::-1])
    starts = rng.random((count, 2)) * (size[::-1] - lengths)
    return np.hstack([starts, starts + lengths]).astype(np.float32)


def peak_growth(run: Callable[[], object]) -> int:
    """By how many bytes the resident memory peaks above its present size. Linux with glibc only."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed pages, still resident, would hide the growth
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    run()
    return peak() - before


def pasting(name: str, count: int, sides: tuple[float, float], size: tuple[int, int]) -> list:
    masks, boxes = rng.random((count, 1, 28, 28), np.float32), boxes_of(count, sides, size)
    feeds = {"masks": masks.swapaxes(0, 1), "boxes": boxes[None], "count": np.int32([count])}
    graph = Graph()
    inputs = [graph.input(key, array.shape, array.dtype) for key, array in feeds.items()]
    graph.output("pasted", paste_masks(*inputs, size))
    ours = runner(graph.to_model())
    memory = peak_growth(lambda: ours(feeds)) / (count * size[0] * size[1])

    def theirs(_: object) -> Tensor:
        return paste_masks_in_image(torch.tensor(masks), torch.tensor(boxes), size)

    assert (ours(feeds)[0][0] != (theirs(None)[:, 0] > 0.5).numpy()).mean() < 1e-5
    return [name, *race(ours, theirs, [feeds] * 3), memory]


def pooling(channels: int, regions: int) -> list:
    feeds = {f"map{s}": noise(1, channels, SIZE[0] // s, SIZE[1] // s) for s in STRIDES[:4]}
    feeds["boxes"], runs = boxes_of(regions, (24, 600), SIZE), []
    for kernel in ("matmul", "native"):
        graph = Graph()
        *maps, boxes = (graph.input(name, array.shape) for name, array in feeds.items())
        graph.output("pooled", roi_align(maps, boxes, STRIDES[:4], kernel=kernel))
        runs.append(runner(graph.to_model()))
    return [f"{regions} regions, {channels} channels", *race(*runs, [feeds] * 3)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(
        ["Pasting", "onnxpost, ms", "paste_masks_in_image, ms", "Ratio", "Peak / masks"],
        [
            pasting("100 masks, 800×1088", 100, (24, 600), SIZE),
            pasting("100 that fill the image", 100, (2000, 3000), SIZE),
            pasting("10 masks, 480×640", 10, (24, 300), (480, 640)),
        ],
    )
    print_table(
        ["RoIAlign", "matmul, ms", "native, ms", "Ratio"],
        [pooling(*case) for case in ((256, 1000), (256, 100), (128, 1000), (64, 1000), (32, 1000))],
    )
    print_table(
        ["Outside the networks", "onnxpost, ms", "torchvision's export, ms", "Ratio"],
        between_the_networks(SIZE, 1000) + between_the_networks((320, 320), 150),
    )
