"""From a camera frame to boxes without computing on padding: `--size`, `--fit tight` and `--fuse`.

    python -m benchmarks.padding targets                   # as a share of the bare export's time
    python -m benchmarks.padding targets --threads 2 --frame 1080,1440
    python -m benchmarks.padding peers                     # whole pipelines on yolov8n
    python -m benchmarks.padding accuracy yolov8n          # what minimal padding costs in AP

Models are written to `--keep` and reused from there. `--photos 0` only writes them.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import onnxpost
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import image_input
from onnxpost.rewrite.resizing import resize
from onnxpost.spec.options import Options
from onnxpost.utils.images import read_image

QUANTISED = "yolov8n_static_int8"  # made here, with onnxruntime's quantiser
MODELS = ("yolov8n", "yolo11n_pose", "yolov8n_seg", "yolov5n", QUANTISED, "yolox_nano")


class Bench:
    def __init__(self, folder: Path, frame: tuple[int, int], count: int, threads: int) -> None:
        self.folder, self.frame, self.threads = folder, frame, threads
        self.frames = [cv2.resize(read_image(p), frame[::-1])[None] for p in photos()[:count]]

    def kept(self, name: str, make: Callable[[], onnx.ModelProto]) -> Path:
        if not (path := self.folder / f"{name}.onnx").exists():
            onnx.save(make(), path)
        return path

    def export(self, name: str) -> Path:
        if name == QUANTISED:
            return self.kept(name, self._quantised)
        return next(zoo().glob(f"*/{name}.onnx"))

    def size(self, name: str) -> tuple[int, int]:
        """The least multiples of 32 that hold the frame at the export's scale."""
        side = max(image_input(onnx.load(self.export(name))).size)
        height, width = (math.ceil(each * side / max(self.frame) / 32) * 32 for each in self.frame)
        return height, width

    def attached(self, name: str, label: str, **options: object) -> Callable[[np.ndarray], object]:
        make = partial(onnxpost.attach, self.export(name), preprocess=True, verify=False, **options)
        run = runner(onnx.load(self.kept(f"{name} {label}", make)), self.threads)
        return lambda frame: run({"image": frame})

    def alone(self, path: Path) -> Callable[[np.ndarray], object]:
        """A detector on its own input, with no pre- or post-processing."""
        model = onnx.load(path)
        run, feeds = runner(model, self.threads), made_up_feeds(model)
        return lambda _: run(feeds)

    def shares(self, contenders: dict[str, Callable[[np.ndarray], object]]) -> list[float]:
        """The first one's milliseconds, and the others' times as a share of its time."""
        if not self.frames:
            return []
        in_turns(contenders, self.frames[:2], 1)  # warms up
        first, *others = in_turns(contenders, self.frames, 1).values()
        return [float(np.median(first)), *(float(np.median(each / first)) for each in others)]

    def _quantised(self) -> onnx.ModelProto:
        from onnxruntime import quantization

        source, path = self.export("yolov8n"), self.folder / "quantised.onnx"
        feeds = photo_feeds(onnx.load(source), Options(), photos()[-16:])
        reader = mock.Mock(spec=["get_next"], get_next=lambda: next(feeds, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, path, reader, per_channel=True, activation_type=unsigned
        )
        return onnx.load(path)


def targets(bench: Bench, names: list[str]) -> None:
    rows = []
    for name in names or MODELS:
        export, size = bench.export(name), bench.size(name)
        label = "{}×{}".format(*size)
        resized = partial(resize, onnx.load(export), Options(size=size))
        contenders = {
            "bare": bench.alone(export),
            "resized": bench.alone(bench.kept(f"{name} {label} alone", resized)),
            "size": bench.attached(name, label, size=size, fuse=True),
            "tight": bench.attached(name, "tight", fit="tight", fuse=True),
        }
        rows.append([name, label, *bench.shares(contenders)])
    print_table(["Model", "Size", "Bare, ms", "Resized, bare", "`--size`", "`--fit tight`"], rows)


def peers(bench: Bench, names: list[str]) -> None:
    size = bench.size("yolov8n")
    label = "{}×{}".format(*size)
    fresh = partial(fresh_export, bench, size)
    contenders = {
        "The bare export": bench.alone(bench.export("yolov8n")),
        "onnxpost, `--size --fuse`": bench.attached("yolov8n", label, size=size, fuse=True),
        "onnxruntime-extensions": extensions(bench),
        "Ultralytics' predictor, `nms=True`": predictor(bench, bench.export("*_ultralytics_nms")),
        f"The same on a fresh export at {label}": predictor(
            bench, bench.kept(f"fresh {label} nms", partial(fresh, nms=True))
        ),
        "That fresh export, bare": bench.alone(bench.kept(f"fresh {label}", fresh)),
    }
    if measured := bench.shares(contenders):
        shares = [1.0, *measured[1:]]
        rows = [
            [name, measured[0] * s, s, s / shares[1]]
            for name, s in zip(contenders, shares, strict=True)
        ]
        print_table(["Pipeline", "ms", "Share of the bare export", "Over ours"], rows)


def fresh_network(bench: Bench) -> Any:
    """What the owner of the weights has. They are copied here from the ONNX file."""
    import torch
    from ultralytics import YOLO

    network = YOLO("yolov8n.yaml")
    network.model.fuse(verbose=False)
    stored = onnx.load(bench.export("yolov8n")).graph.initializer
    weights = {each.name: torch.tensor(numpy_helper.to_array(each)) for each in stored}
    assert not network.model.load_state_dict(weights, strict=False).missing_keys
    network.model.pt_path = str(bench.folder / "fresh.pt")  # it writes beside that
    return network


def fresh_export(bench: Bench, size: tuple[int, int], **settings: object) -> onnx.ModelProto:
    network = fresh_network(bench)
    return onnx.load(network.export(format="onnx", imgsz=size, simplify=False, **settings))


def predictor(bench: Bench, path: Path) -> Callable[..., Any]:
    import torch
    from ultralytics import YOLO

    options, session = onnxruntime.SessionOptions(), onnxruntime.InferenceSession
    options.intra_op_num_threads = bench.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    network, size = YOLO(path, task="detect"), image_input(onnx.load(path)).size
    predict = partial(network.predict, imgsz=size, verbose=False)
    # It has no setting for the number of threads.
    with mock.patch("onnxruntime.InferenceSession", lambda file, *_, **__: session(file, options)):
        assert len(predict(cv2.imread(str(zoo() / "images" / "bus.jpg")))[0].boxes)
    torch.set_num_threads(bench.threads)
    cv2.setNumThreads(bench.threads)
    return lambda frame, **settings: predict(frame[0], **settings)


def extensions(bench: Bench) -> Callable[[np.ndarray], object]:
    """The steps of its own YOLOv8 recipe, from a decoded frame to boxes in that frame."""
    from onnxruntime_extensions.tools import pre_post_processing as steps
    from onnxruntime_extensions.tools.pre_post_processing.utils import IoMapEntry

    frame = steps.create_named_value("image", onnx.TensorProto.UINT8, ["height", "width", 3])
    pipeline = steps.PrePostProcessor([frame], onnx_opset=18)
    pipeline.add_pre_processing(
        [
            steps.Identity(name="Frame"),
            steps.Resize((640, 640), policy="not_larger"),
            steps.LetterBox(target_shape=(640, 640)),
            steps.ChannelsLastToChannelsFirst(),
            steps.ImageBytesToFloat(),
            steps.Unsqueeze([0]),
        ]
    )
    sources = [
        IoMapEntry(name, 0, at + 1) for at, name in enumerate(["Frame", "Resize", "LetterBox"])
    ]
    pipeline.add_post_processing(
        [
            steps.Squeeze([0]),
            steps.Transpose([1, 0]),
            steps.Split(num_outputs=2, axis=-1, splits=[4, 80]),
            steps.SelectBestBoundingBoxesByNMS(iou_threshold=0.7, score_threshold=0.25),
            (steps.ScaleNMSBoundingBoxesAndKeyPoints(), sources),
        ]
    )
    model = onnx.load(bench.export("yolov8n"))
    del model.graph.value_info[:]  # it refuses a model that describes its output twice
    run = runner(pipeline.run(model), bench.threads)
    assert len(run({"image": read_image(zoo() / "images" / "bus.jpg")})[0])
    return lambda frame: run({"image": frame[0]})


def accuracy(bench: Bench, names: list[str]) -> None:
    """Box AP, or keypoint AP for poses, with the usual fit and with the tight one."""
    rows = []
    for name in names or MODELS:
        labels = zoo() / "coco" / ("person_keypoints.json" if "pose" in name else "instances.json")
        measure = partial(onnxpost.evaluate, bench.export(name), zoo() / "coco" / "images", labels)
        results = [measure(fit=fit) for fit in (None, "tight")]
        own, tight = ((each.keypoints or each).AP for each in results)
        rows.append([name, f"{own:.4f}", f"{tight:.4f}", f"{tight - own:+.4f}"])
    print_table(["Model", "AP as exported", "With `--fit tight`", "Difference"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (targets, peers, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--frame", default="1080,1920", help="height,width")
    parser.add_argument("--photos", type=int, default=20)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    height, width = map(int, arguments.frame.split(","))
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        bench = Bench(folder, (height, width), arguments.photos, arguments.threads)
        tables[arguments.table](bench, arguments.models)


if __name__ == "__main__":
    main()
