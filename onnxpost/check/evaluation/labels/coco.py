"""COCO JSON: one file with the images, the categories and the annotations."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, ValidationError

from onnxpost.check.evaluation.labels.dataset import (
    Dataset,
    LabelledImage,
    LabelledObject,
    check_pixels,
    check_size,
)
from onnxpost.check.evaluation.labels.folders import ImageFolder
from onnxpost.errors import OnnxpostError
from onnxpost.utils.text import counted, some

_LARGEST_FILE = 1 << 30
_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" is 7


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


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
    size: tuple[PositiveInt, PositiveInt]
    counts: list[Annotated[int, Field(ge=0)]] | str


class _Annotation(_Entry):
    image_id: _Id
    category_id: int
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]
    area: NonNegativeFloat | None = None
    iscrowd: bool | None = None
    segmentation: list[list[float]] | list[float] | _RunLengths | None = None
    keypoints: list[float] | None = None
    attributes: Any = None

    @property
    def is_cvat_mask(self) -> bool:
        """CVAT sets `iscrowd` on every mask, and gives every object the attribute `occluded`."""
        return bool(
            self.iscrowd and isinstance(self.attributes, dict) and "occluded" in self.attributes
        )


class _File(_Entry):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(source: Path, folder: ImageFolder) -> Dataset:
    contents = _parse(source)
    _check_ids(source, contents)
    classes = {each.id: (each.name or "").strip() or str(each.id) for each in contents.categories}
    objects: dict[int | str, list[LabelledObject]] = {image.id: [] for image in contents.images}
    for index, each in enumerate(contents.annotations):
        objects[each.image_id].append(_object(f"{source}: annotations[{index}]", each))

    images = []
    for entry in contents.images:
        if not (name := entry.file_name or entry.coco_url):
            raise OnnxpostError(f"{source}: image {entry.id} has no file_name. Add it")
        label = f"{name} (id {entry.id})"
        if path := folder.claim(name, label):
            images.append(LabelledImage(entry.id, path, folder.size_of(path), objects[entry.id]))
            check_size(f"{source}: {label}", (entry.height or 0, entry.width or 0), images[-1])
    notes, listed = folder.account_for_missing(source, len(images)), {each.path for each in images}
    if masks := sum(each.is_cvat_mask for each in contents.annotations):
        notes.append(
            f"CVAT marks every mask as a crowd. Its {counted(masks, 'mask')} count as objects."
        )
    if unlisted := [path.name for path in folder.paths if path not in listed]:
        notes.append(f"Left out, because {source.name} does not list them: {some(unlisted)}.")
    check_pixels(source, images, "each bbox as left, top, width, height")
    # Equal scores rank by image, which COCO's tools take by ascending id.
    images.sort(key=lambda image: (isinstance(image.id, str), image.id))
    # Roboflow's category 0 is the parent of all others, and has no objects.
    has_parent = any(
        each.id and each.supercategory == classes.get(0, ()) for each in contents.categories
    )
    has_parent &= all(each.category_id for each in contents.annotations)
    return Dataset(source, "COCO", images, dict(sorted(classes.items())), notes, has_parent)


def _check_ids(source: Path, contents: _File) -> None:
    """Each id is listed once, and each annotation has ids that are listed."""
    for kind, entries in (("image", contents.images), ("category", contents.categories)):
        ids = Counter(each.id for each in entries)
        if repeated := [key for key, count in ids.items() if count > 1]:
            raise OnnxpostError(
                f"{source} repeats the {kind} id {some(repeated)}: give each {kind} its own"
            )
        for index, each in enumerate(contents.annotations):
            if (own := getattr(each, f"{kind}_id")) not in ids:
                raise OnnxpostError(
                    f"{source}: annotations[{index}] has the {kind}_id {own}, which the file does "
                    "not list. List it, or remove the annotation"
                )


def _parse(source: Path) -> _File:
    with source.open("rb") as stream:
        if source.stat().st_size > _LARGEST_FILE:
            raise OnnxpostError(
                f"{source} is over the limit of 1 GiB: give the labels of one split"
            )
        contents = stream.read(_LARGEST_FILE)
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


def _object(where: str, entry: _Annotation) -> LabelledObject:
    if entry.keypoints and len(entry.keypoints) % 3:
        raise OnnxpostError(
            f"{where} has {len(entry.keypoints)} keypoint values: give x, y and visibility for each"
        )
    return LabelledObject(
        entry.category_id,
        entry.bbox,
        entry.area or None,  # some tools write 0 for every area
        bool(entry.iscrowd) and not entry.is_cvat_mask,
        _outline(entry.segmentation),
        entry.keypoints or None,
    )


def _outline(segmentation: Any) -> Any:
    if isinstance(segmentation, _RunLengths):
        return {"size": list(segmentation.size), "counts": segmentation.counts}
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    # Under three points enclose nothing, and COCO's tools would take two for a box.
    return [polygon for polygon in segmentation or () if len(polygon) >= 6] or None
