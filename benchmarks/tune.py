"""What a search costs against one evaluation, and how time and memory grow with the images.

python -m benchmarks.tune [time] [memory] [growth]
"""

import json
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import onnxpost
from benchmarks.harness import in_turns, print_table, zoo
from onnxpost.workflows.demo import bundled_detector
from tests.support.labelled import write_coco, write_scenes

FEW, MANY = 50, 500


def time() -> None:
    job = zoo() / "models" / "yolov8n.onnx", zoo() / "coco/images", zoo() / "coco/instances.json"
    searches = []
    contenders = {
        "eval": lambda job: onnxpost.evaluate(*job),
        "tune": lambda job: searches.append(onnxpost.tune(*job, goal="ap")),
    }
    evaluate, tune = (float(each[0]) / 1000 for each in in_turns(contenders, [job], 1).values())
    row = [evaluate, len(searches[0].trials), tune, tune / evaluate]
    print_table(["eval, s", "settings", "tune, s", "ratio"], [row])


def repeated(source: Path, coco: dict, folder: Path, count: int) -> tuple[Path, Path]:
    """The first images of `source` again and again under new names, with their labels."""
    (folder / "images").mkdir()
    images, annotations = [], []
    for number in range(count):
        image = coco["images"][number % FEW]
        name = f"{number}{Path(image['file_name']).suffix}"
        (folder / "images" / name).symlink_to((source / image["file_name"]).absolute())
        images.append(image | {"id": number, "file_name": name})
        own = (each for each in coco["annotations"] if each["image_id"] == image["id"])
        annotations += [each | {"image_id": number} for each in own]
    labels = coco | {"images": images, "annotations": annotations}
    return folder / "images", write_coco(folder / "labels.json", labels)


def cost(function: str, model: Path, data: tuple[Path, Path], options: dict) -> list[float]:
    """The seconds and the peak megabytes of one call."""
    call, start = getattr(onnxpost, function), perf_counter()
    call(model, *data, **options, **{"goal": "ap"} if function == "tune" else {})
    unit = 1 if sys.platform == "darwin" else 1024
    return [perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6]


def costs(model: Path, source: Path, coco: dict, counts: tuple[int, int], **options: str) -> None:
    """Each call runs in a process of its own, so that its peak memory is its own."""
    rows = []
    for function in ("evaluate", "tune"):
        for count in counts:
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                data = repeated(source, coco, Path(folder), count)
                job = fresh.submit(cost, function, model, data, options)
                rows.append([function, count, *job.result()])
    print_table([model.stem, "images", "s", "peak MB"], rows)


def memory() -> None:
    coco = json.loads((zoo() / "coco" / "instances.json").read_text())
    costs(zoo() / "models" / "yolox_nano.onnx", zoo() / "coco" / "images", coco, (FEW, MANY))


def growth() -> None:
    with tempfile.TemporaryDirectory() as folder:
        coco = write_scenes(Path(folder), FEW)
        costs(bundled_detector(), Path(folder, "images"), coco, (100, 1000), nms="hard")


if __name__ == "__main__":
    for part in (time, memory, growth):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
