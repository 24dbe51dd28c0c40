"""What a search costs against one evaluation, and how memory grows with the images.

python -m benchmarks.tune [time] [memory]
"""

import json
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnxpost
from benchmarks.harness import in_turns, print_table, zoo
from tests.support.labelled import write_coco

FEW, MANY = 50, 500


def time() -> None:
    job = zoo() / "models" / "yolov8n.onnx", zoo() / "coco/images", zoo() / "coco/instances.json"
    searches = []
    contenders = {
        "eval": lambda job: onnxpost.evaluate(*job),
        "tune": lambda job: searches.append(onnxpost.tune(*job)),
    }
    evaluate, tune = (float(each[0]) / 1000 for each in in_turns(contenders, [job], 1).values())
    row = [evaluate, len(searches[0].trials), tune, tune / evaluate]
    print_table(["eval, s", "settings", "tune, s", "ratio"], [row])


def repeated_photos(folder: Path, count: int) -> tuple[Path, Path]:
    """The zoo's first photos again and again under new names, with their labels."""
    coco = json.loads((zoo() / "coco" / "instances.json").read_text())
    (folder / "images").mkdir()
    images, annotations = [], []
    for number in range(count):
        image = coco["images"][number % FEW]
        original = (zoo() / "coco" / "images" / image["file_name"]).absolute()
        (folder / "images" / f"{number}.jpg").symlink_to(original)
        images.append(image | {"id": number, "file_name": f"{number}.jpg"})
        own = (each for each in coco["annotations"] if each["image_id"] == image["id"])
        annotations += [each | {"image_id": number} for each in own]
    coco |= {"images": images, "annotations": annotations}
    return folder / "images", write_coco(folder / "labels.json", coco)


def peak_megabytes(function: str, images: Path, labels: Path) -> float:
    getattr(onnxpost, function)(zoo() / "models" / "yolox_nano.onnx", images, labels)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def memory() -> None:
    rows = []
    for function in ("evaluate", "tune"):
        peaks = []
        for count in (FEW, MANY):
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                data = repeated_photos(Path(folder), count)
                peaks.append(fresh.submit(peak_megabytes, function, *data).result())
        rows.append([function, *peaks, 1000 * (peaks[1] - peaks[0]) / (MANY - FEW)])
    print_table(
        ["yolox_nano, peak MB", f"{FEW} images", f"{MANY} images", "kB for each more"], rows
    )


if __name__ == "__main__":
    for part in (time, memory):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
