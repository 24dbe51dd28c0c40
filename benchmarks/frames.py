"""From a camera frame to detections with yolov8n, against OpenCV around the bare model."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import get_args

import cv2
import numpy as np
import onnx
from onnxruntime_extensions.tools import pre_post_processing as steps
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import onnxpost
from benchmarks.harness import in_turns, photos, print_table, runner, zoo
from onnxpost.inference.frames import from_rgb
from onnxpost.model.interface import image_input
from onnxpost.reference import convert_boxes
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.rewrite.splicing.frames import declare_frames
from onnxpost.spec.options import Interpolation, Options
from onnxpost.spec.pixels import YUV_FORMATS, Camera
from onnxpost.utils.images import read_image

CANVAS = (640, 640)
FRAMES = [(480, 640), (1080, 1920), (375, 500), (720, 1280), (2160, 3840), (3024, 4032)]


class OpenCvApp:
    """What a careful app does without us: reused buffers, and decoding of survivors only."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.network = runner(model)
        self.canvas = np.empty((*CANVAS, 3), np.uint8)
        self.planes = np.empty((3, *CANVAS), np.uint8)
        self.blob = np.empty((1, 3, *CANVAS), np.float32)

    def prepare(self, frame: np.ndarray) -> Placement:
        placed = Placement.of(frame.shape[:2], CANVAS, "letterbox")
        (height, width), (top, left) = placed.size, placed.corner
        resized = frame if placed.size == placed.frame else cv2.resize(frame, (width, height))
        margins = top, CANVAS[0] - height - top, left, CANVAS[1] - width - left
        cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, self.canvas, (114,) * 3)
        cv2.split(self.canvas, list(self.planes))
        np.multiply(self.planes, np.float32(1 / 255), out=self.blob[0])
        return placed

    def __call__(self, frame: np.ndarray) -> object:
        placed = self.prepare(frame)
        head = self.network({"images": self.blob})[0][0]
        rows = head[:, head[4:].max(0) > 0.25].T
        scores, labels = rows[:, 4:].max(1), rows[:, 4:].argmax(1)
        rectangles = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
        kept = np.array(cv2.dnn.NMSBoxesBatched(rectangles, scores, labels, 0.25, 0.7), int)[:300]
        rectangles[:, 2:] += rectangles[:, :2]
        return placed.boxes_to_frame(rectangles[kept]), scores[kept], labels[kept]


def extensions() -> Callable[[np.ndarray], object]:
    """The steps of its own YOLOv8 recipe, after decoding."""
    graph = onnxpost.graphs.Graph(18)
    graph.output("pixels", graph.input("images", [1, 3, *CANVAS]))
    frame = steps.create_named_value("image", onnx.TensorProto.UINT8, ["height", "width", 3])
    pipeline = steps.PrePostProcessor([frame], onnx_opset=18)
    pipeline.add_pre_processing(
        [
            steps.Resize(CANVAS, policy="not_larger"),
            steps.LetterBox(target_shape=CANVAS),
            steps.ChannelsLastToChannelsFirst(),
            steps.ImageBytesToFloat(),
            steps.Unsqueeze([0]),
        ]
    )
    run = runner(pipeline.run(graph.to_model()))
    return lambda frame: run({"image": frame})


def accuracy(bare: onnx.ModelProto) -> None:
    """Box AP with the letterbox in the graph, and with OpenCV's outside it."""
    fair = {"score": 0.001, "multi_label": True, "max_det": 100}
    inside, outside = (runner(onnxpost.attach(bare, preprocess=p, **fair)) for p in (True, False))
    app = OpenCvApp(bare)

    def with_opencv(frame: np.ndarray) -> list[np.ndarray]:
        placed = app.prepare(frame)
        boxes, *rest = outside({"images": app.blob})
        return [placed.boxes_to_frame(boxes), *rest]

    ways = {"`--preprocess`": lambda frame: inside({"image": frame[None]}), "OpenCV": with_opencv}
    rows = []
    with redirect_stdout(None):
        labels = COCO(zoo() / "coco" / "instances.json")
        categories = sorted(labels.cats)
        for name, detect in ways.items():
            found = []
            for path in photos():
                boxes, scores, classes, count = (each[0] for each in detect(read_image(path)))
                rectangles = convert_boxes(boxes[:count], "xyxy", "xywh")
                for box, score, label in zip(rectangles, scores, classes, strict=False):
                    found.append([int(path.stem), *box, score, categories[label]])
            scoring = COCOeval(labels, labels.loadRes(np.array(found)), "bbox")
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
            rows.append([name, f"{scoring.stats[0]:.4f}"])
    print_table(["Letterbox", "AP"], rows)


def preprocessing(bare: onnx.ModelProto, **options: object) -> Callable[[np.ndarray], object]:
    """Ours alone. One pixel is returned, since a detector would read the rest in place."""
    graph = onnxpost.graphs.Graph()
    pixels, _ = declare_frames(graph, image_input(bare), Options(**options))
    graph.output("pixel", pixels[:, :1, :1, :1])
    run = runner(graph.to_model())
    return lambda frame: run({"image": frame[None]})


def frames_of_size(height: int, width: int) -> list[np.ndarray]:
    return [cv2.resize(read_image(path), (width, height)) for path in photos()[::16]]


def speed(bare: onnx.ModelProto) -> None:
    whole = runner(onnxpost.attach(bare, preprocess=True))
    contenders = {"ours": lambda frame: whole({"image": frame[None]}), "app": OpenCvApp(bare)}
    rows = []
    for height, width in FRAMES:
        times = in_turns(contenders, frames_of_size(height, width))
        ratio = np.median(times["app"] / times["ours"])
        rows.append([f"{width}×{height}", *map(np.median, times.values()), f"{ratio:.3f}×"])
    print_table(["Frame", "Ours, ms", "OpenCV + model + NumPy", "Our speed"], rows)


def resizing(bare: onnx.ModelProto) -> None:
    """The preprocessing alone, of RGB frames and of NV12 frames."""
    app = OpenCvApp(bare)
    of_rgb = {"ours": preprocessing(bare), "OpenCV": app.prepare, "extensions": extensions()}
    of_nv12 = {
        "ours": preprocessing(bare, pixels="nv12"),
        "OpenCV": lambda frame: app.prepare(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)),
    }
    rows = []
    for height, width in FRAMES:
        frames = frames_of_size(height, width)
        rgb = in_turns(of_rgb, frames)
        nv12 = in_turns(of_nv12, [from_rgb(frame, Camera("nv12")) for frame in frames])
        rows.append([f"{width}×{height}", *map(np.median, [*rgb.values(), *nv12.values()])])
    header = ["Frame", "RGB: ours, ms", "OpenCV", "onnxruntime-extensions"]
    print_table([*header, "NV12: ours, ms", "OpenCV"], rows)


def filters(bare: onnx.ModelProto) -> None:
    """Each `--interpolation` on 1080p frames, against the library that it follows."""
    app, frames, rows = OpenCvApp(bare), frames_of_size(1080, 1920), []
    for name in get_args(Interpolation):
        kind = name.removeprefix("pillow-").upper()

        def theirs(frame: np.ndarray, name: str = name, kind: str = kind) -> None:
            if name.startswith("pillow-"):
                small = Image.fromarray(frame).resize((640, 360), Image.Resampling[kind])
            else:
                flag = getattr(cv2, f"INTER_{kind.removeprefix('BI')}")
                small = cv2.resize(frame, (640, 360), interpolation=flag)
            app.prepare(np.asarray(small))

        times = in_turns(
            {"ours": preprocessing(bare, interpolation=name), "theirs": theirs}, frames
        )
        rows.append([f"`{name}`", *map(np.median, times.values())])
    print_table(["`--interpolation`", "Ours, ms", "OpenCV or Pillow, ms"], rows)


def cameras(bare: onnx.ModelProto) -> None:
    """Each format, against OpenCV's conversion, resizing and, for a phone, turning."""
    app, rows = OpenCvApp(bare), []
    for pixels, rotate in (*((each, 0) for each in YUV_FORMATS), ("nv21", 90)):
        camera, code = (
            Camera(pixels, rotate=rotate),
            getattr(cv2, f"COLOR_YUV2RGB_{pixels.upper()}"),
        )

        def with_opencv(frame: np.ndarray, code: int = code, rotate: int = rotate) -> None:
            rgb = cv2.cvtColor(frame, code)
            if rotate:
                rgb = cv2.rotate(cv2.resize(rgb, (640, 360)), cv2.ROTATE_90_CLOCKWISE)
            app.prepare(rgb)

        rows.append([f"`{pixels}`" + f", turned by {rotate}°" * bool(rotate)])
        for size in (720, 1280), (1080, 1920):
            options = {"pixels": pixels, "rotate": rotate}
            ours = {"any": preprocessing(bare, **options)}
            ours["one"] = preprocessing(bare, frame=size, **options)
            frames = [from_rgb(each, camera) for each in frames_of_size(*camera.turned(size))]
            rows[-1] += map(np.median, in_turns(ours | {"OpenCV": with_opencv}, frames).values())
    columns = ["`--preprocess`", "`--frame`", "OpenCV"]
    print_table(
        ["ms", *(f"{size}: {name}" for size in ("720p", "1080p") for name in columns)], rows
    )


if __name__ == "__main__":
    cv2.setNumThreads(1)
    parts = {each.__name__: each for each in (speed, resizing, filters, cameras, accuracy)}
    for part in sys.argv[1:] or parts:
        parts[part](onnx.load(zoo() / "models" / "yolov8n.onnx"))
