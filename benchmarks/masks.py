"""YOLO prototype masks at 640 x 640 against Ultralytics' `process_mask`, on real photos."""

import numpy as np
import torch
from ultralytics.utils.ops import process_mask

import onnxpost
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from onnxpost.graphs import Graph
from onnxpost.graphs.frames.preprocess import Placement
from onnxpost.graphs.masks import prototype_masks
from onnxpost.model.runtime import Tensors
from onnxpost.spec.options import Options

SIZE = (640, 640)


def main() -> None:
    torch.set_num_threads(1)
    graph = Graph(18)
    detections = {
        "boxes": graph.input("boxes", [1, "K", 4]),
        "coefficients": graph.input("coefficients", [1, "K", 32]),
        "count": graph.input("count", [1], np.int32),
    }
    prototypes = graph.input("prototypes", [1, 32, 160, 160])
    graph.output("masks", prototype_masks(detections, prototypes, Placement.filling(graph, SIZE)))

    def theirs(feeds: Tensors) -> object:
        given = (torch.from_numpy(feeds[n][0]) for n in ("prototypes", "coefficients", "boxes"))
        return process_mask(*given, SIZE, upsample=True)

    contenders = {"ours": runner(graph.to_model()), "theirs": theirs}
    source = zoo() / "models" / "yolov8n_seg.onnx"
    model = onnxpost.attach(source, layout="ultralytics", score=0.001, verify=False)
    detector = runner(model)
    outputs = [detector(feeds) for feeds in photo_feeds(model, Options(), photos()[::8])]
    table = []
    for score in (0.25, 0.01, 0.001):
        inputs = [
            {
                "boxes": rows[:, :count, :4].copy(),
                "coefficients": rows[:, :count, 6:].copy(),
                "count": np.array([count], np.int32),
                "prototypes": cells,
            }
            for rows, cells in outputs
            if (count := (rows[0, :, 4] > score).sum())
        ]
        ours, peer = (np.median(ms) for ms in in_turns(contenders, inputs, 1).values())
        masks = int(np.median([feeds["count"] for feeds in inputs]))
        table.append([score, masks, ours, peer, f"{peer / ours:.1f}×"])
    print_table(["Score", "Median masks", "Ours, ms", "process_mask, ms", "Our speed"], table)


if __name__ == "__main__":
    main()
