"""COCO JSON: one file with the images, the categories and the annotations."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, FailFast, Field, NonNegativeFloat, NonNegativeInt, ValidationError

from onnxpost.check.evaluation.labels.dataset import Collector, Dataset, LabelledObject
from onnxpost.errors import OnnxpostError
from onnxpost.utils.files import read_bytes
from onnxpost.utils.text import counted, plain, some

_LARGEST_FILE = 1 << 30
_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" is 7


class _Entry(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    """Keys that are not listed are ignored."""


class _Image(_Entry):
    id: _Id
    file_name: str | None = None
    coco_url: str | None = None  # LVIS gives no other name
    width: float | None = None
    height: float | None = None


class _Category(_Entry):
    id: int
    name: str | None = None
    supercategory: Any = None


class _RunLengths(_Entry):
    size: list[int]
    counts: list[NonNegativeInt] | str


class _Annotation(_Entry):
    image_id: _Id
    category_id: int
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]
    area: NonNegativeFloat | None = None
    iscrowd: bool | None = None
    segmentation: list[list[float]] | list[float] | _RunLengths | None = None
    keypoints: list[float] | None = None
    attributes: Any = None


class _File(_Entry):
    images: Annotated[list[_Image], FailFast()]
    annotations: Annotated[list[_Annotation], FailFast()]
    categories: list[_Category]


def read_coco(source: Path, collector: Collector) -> Dataset:
    contents, images, cvat_masks = _parse(source), {}, 0
    collector.source = source  # and not the folder that it was found in
    for kind, entries in (("image", contents.images), ("category", contents.categories)):
        if repeated := [key for key, count in Counter(e.id for e in entries).items() if count > 1]:
            raise OnnxpostError(
                f"{source} repeats the {kind} id {some(repeated)}: give each {kind} its own"
            )
    classes = {each.id: (each.name or "").strip() or str(each.id) for each in contents.categories}
    for entry in contents.images:
        if not (name := entry.file_name or entry.coco_url):
            raise OnnxpostError(f"{source}: image {entry.id} has no file_name. Add it")
        label, size = plain(f"{name} (id {entry.id})"), (entry.height or 0, entry.width or 0)
        images[entry.id] = collector.claim(label, collector.find(name.strip()), size, entry.id)
    for index, each in enumerate(contents.annotations):
        where, points = f"{source}: annotations[{index}] has", each.keypoints or []
        if each.image_id not in images or each.category_id not in classes:
            key = "category_id" if each.image_id in images else "image_id"
            raise OnnxpostError(
                f"{where} the {key} {getattr(each, key)}, which the file does not list. List it, "
                "or remove the annotation"
            )
        if len(points) % 3:
            raise OnnxpostError(
                f"{where} {len(points)} keypoint values: give x, y and visibility for each"
            )
        # CVAT sets `iscrowd` on every mask, and gives every object the attribute `occluded`.
        from_cvat = isinstance(each.attributes, dict) and "occluded" in each.attributes
        cvat_masks += bool(each.iscrowd and from_cvat)
        if image := images[each.image_id]:
            details = each.area, bool(each.iscrowd and not from_cvat), _outline(each.segmentation)
            image.objects.append(LabelledObject(each.category_id, each.bbox, *details, points))
    note = f"CVAT marks every mask as a crowd. Its {counted(cvat_masks, 'mask')} count as objects."
    dataset = collector.dataset("COCO", dict(sorted(classes.items())), [note] if cvat_masks else [])
    # Equal scores rank by image, which COCO's tools take by ascending id.
    dataset.images.sort(key=lambda image: (isinstance(image.id, str), image.id))
    # Roboflow's category 0 is the parent of all others, and has no objects.
    is_parent = any(c.id and c.supercategory == classes.get(0, ()) for c in contents.categories)
    is_unused = all(each.category_id for each in contents.annotations)
    return replace(dataset, has_parent=is_parent and is_unused)


def _parse(source: Path) -> _File:
    contents = read_bytes(source, _LARGEST_FILE, "Give the labels of one split")
    try:
        data = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise OnnxpostError(f"{source} is not valid JSON: {error}. Export it again") from None
    if not isinstance(data, dict) or not data.keys() >= _File.model_fields.keys():
        raise OnnxpostError(
            f"{source} is not COCO labels, which are one object with the keys images, annotations "
            "and categories. Export the labels as COCO JSON"
        )
    try:
        return _File.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"][:3])[1:]
        cause = f"is {problem['input']!r:.60} but {problem['msg'].removeprefix('Input ')}"
        if problem["type"] == "missing":
            cause = "is missing" if len(problem["loc"]) <= 3 else "has too few values"
        raise OnnxpostError(f"{source}: {key} {cause}. Correct it") from None


def _outline(segmentation: Any) -> Any:
    if isinstance(segmentation, _RunLengths):
        return dict(segmentation)
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    # Under three points enclose nothing, and COCO's tools would take two for a box.
    return [polygon for polygon in segmentation or () if len(polygon) >= 6] or None
