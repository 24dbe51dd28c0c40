"""The folder in which the examples of the docs and of the docstrings run."""

import shutil
from pathlib import Path

from PIL import Image

from onnxpost.scenes import CLASS_NAMES, generate_scene
from tests.support.helpers import SHAPES
from tests.support.owners import scene_photos, shapes_script, write_csv

ROOT = Path(__file__).parents[2]


def fill_folder(folder):
    """The bundled detector stands in for yolov8n, and generated scenes for labelled photos."""
    shutil.copy(SHAPES, folder / "yolov8n.onnx")
    for name in ("models", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=lambda *_: ["node_modules"])
    Image.fromarray(generate_scene(0).image).save(folder / "photo.jpg")
    (folder / "photos").mkdir()
    (folder / "photos/classes.txt").write_text("\n".join(CLASS_NAMES))
    for seed, name in enumerate("abcdefgh", 1):
        scene = generate_scene(seed)
        Image.fromarray(scene.image).save(folder / f"photos/{name}.jpg")
        lines = (
            f"{label} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n"
            for label, (x1, y1, x2, y2) in zip(scene.labels, scene.boxes / 160, strict=True)
        )
        (folder / f"photos/{name}.txt").write_text("".join(lines))
    photos = [shapes_script(each) for each in scene_photos(3)]
    write_csv(folder / "expected.csv", photos)
    return folder
