"""The numbers that define sliced inference, for the graph and its reference alike."""

from onnxpost.spec.options import Options

# A box is a fragment if it comes within this share of a tile's side of an inner edge of its tile.
EDGE_MARGIN = 0.01
# Boxes of two tiles show one object if their IoU is above this, where both tiles can see.
SAME_OBJECT_IOU = 0.5
# A tile's scores before Soft-NMS lowered them, so that the merge lowers each only once.
RAW_SCORES = "onnxpost/raw_scores"


def tile_step(options: Options) -> int:
    """The distance between neighbouring tiles. NV12 can be cut only at even pixels."""
    assert options.tile is not None
    step = options.tile - int(options.overlap * options.tile)
    return step - step % 2 if options.pixels in ("nv12", "nv21") else step
