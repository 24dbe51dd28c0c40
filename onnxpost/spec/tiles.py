"""The numbers that define sliced inference, for the graph and its reference alike."""

import math

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import Options

# A box is a fragment if it comes within this share of a tile's side of an inner edge of its tile.
EDGE_MARGIN = 0.01
# Boxes of two tiles show one object if their IoU is above this, where both tiles can see.
SAME_OBJECT_IOU = 0.5
# The least side of a large box, as a share of the frame's longer side and in a detector's pixels.
_LARGE_SHARE, _LARGE_PIXELS = 0.08, 50
# A fragment or a large box is part of a large box of the whole frame that covers this share of
# it, and has this share of its score.
PART_COVER, PART_SCORE = 0.3, 0.3
# A tile's scores before Soft-NMS lowered them, so that the merge lowers each only once.
RAW_SCORES = "onnxpost/raw_scores"
_MOST_TILES = 10_000


def tile_step(options: Options) -> int:
    """The distance between neighbouring tiles. NV12 can be cut only at even pixels."""
    assert options.tile is not None
    step = options.tile - int(options.overlap * options.tile)
    return step - step % 2 if options.camera.is_yuv else step


def large_side(options: Options) -> float:
    """The share of the frame's longer side above which a box is large.

    The run on the whole frame sees such an object well, and a tile sees too little around it. The
    tile's side stands for the detector's.
    """
    return max(_LARGE_SHARE, _LARGE_PIXELS / (options.tile or 1))


def refuse_too_many_tiles(size: tuple[int, int], options: Options) -> None:
    """Raise if a frame of this height and width would keep the detector busy for very long."""
    if not (tile := options.tile):
        return
    count = math.prod(math.ceil(max(side - tile, 0) / tile_step(options)) + 1 for side in size)
    if count > _MOST_TILES:
        raise OnnxpostError(
            f"a frame of {size[1]}x{size[0]} has {count:,} tiles, over the limit of "
            f"{_MOST_TILES:,}: attach with a larger --tile or a smaller --overlap"
        )
