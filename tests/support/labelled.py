"""Labelled images in each of the three formats, and pycocotools' figures for them."""

import json

from PIL import Image

from onnxpost.scenes import CLASS_NAMES, generate_scene

_COCO_WORDS = {
    "boxes": ("bbox", "bbox"),
    "masks": ("segm", "segmentation"),
    "keypoints": ("keypoints", "keypoints"),
}
_BOX_STATS = "AP AP50 AP75 AP_small AP_medium AP_large AR1 AR10 AR100 AR_small AR_medium AR_large"
_POINT_STATS = "AP AP50 AP75 AP_medium AP_large AR20 - - AR_medium AR_large"


def write_scenes(folder, count, first_seed=0):
    """Generated scenes in `folder`/images, and their labels as COCO data."""
    (folder / "images").mkdir(parents=True)
    categories = [{"id": 10 * (n + 1), "name": name} for n, name in enumerate(CLASS_NAMES)]
    coco = {"images": [], "annotations": [], "categories": categories}
    for number in range(count):
        scene, name = generate_scene(first_seed + number), f"{number:05}.png"
        Image.fromarray(scene.image).save(folder / "images" / name, compress_level=1)
        coco["images"].append({"id": number, "file_name": name, "width": 160, "height": 160})
        for (x1, y1, x2, y2), label in zip(scene.boxes.tolist(), scene.labels, strict=True):
            coco["annotations"].append(
                {
                    "id": len(coco["annotations"]) + 1,
                    "image_id": number,
                    "category_id": categories[label]["id"],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                }
            )
    return coco


def write_coco(path, coco):
    path.write_text(json.dumps(coco))
    return path


def write_yolo(folder, coco, names=True):
    folder.mkdir(parents=True)
    numbers = {category["id"]: number for number, category in enumerate(coco["categories"])}
    if names:
        (folder / "classes.txt").write_text("\n".join(c["name"] for c in coco["categories"]))
    for image, annotations in _by_image(coco):
        width, height, lines = image["width"], image["height"], []
        for each in annotations:
            x, y, w, h = each["bbox"]
            box = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
            lines.append(" ".join(map(str, [numbers[each["category_id"]], *box])))
        (folder / image["file_name"]).with_suffix(".txt").write_text("\n".join(lines))
    return folder


def write_voc(folder, coco):
    folder.mkdir(parents=True)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for image, annotations in _by_image(coco):
        text = f"<filename>{image['file_name']}</filename>"
        text += f"<size><width>{image['width']}</width><height>{image['height']}</height></size>"
        for each in annotations:
            x, y, w, h = each["bbox"]
            text += (
                f"\n<object><name>{names[each['category_id']]}</name><bndbox><xmin>{x}</xmin>"
                f"<ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            )
        file = (folder / image["file_name"]).with_suffix(".xml")
        file.write_text(f"<annotation>{text}</annotation>")
    return folder


def pycocotools_stats(labels, saved, kind):
    """By the names of `Metrics`, for boxes, masks or keypoints."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    iou_type, key = _COCO_WORDS[kind]
    # With more than this one key, pycocotools would size every detection by its box.
    wanted = ("image_id", "category_id", "score", key)
    entries = [{name: each[name] for name in wanted} for each in json.loads(saved.read_text())]
    truth = COCO(labels)
    truth.dataset.setdefault("info", {})
    peer = COCOeval(truth, truth.loadRes(entries), iou_type)
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    names = _POINT_STATS if kind == "keypoints" else _BOX_STATS
    pairs = zip(names.split(), peer.stats.tolist(), strict=True)
    return {name: None if value < 0 else value for name, value in pairs if name != "-"}


def _by_image(coco):
    for image in coco["images"]:
        yield image, [each for each in coco["annotations"] if each["image_id"] == image["id"]]
