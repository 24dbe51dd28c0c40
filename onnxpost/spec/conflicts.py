"""Options that cannot go together, each with the message that says why."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from onnxpost.spec.pixels import PLANES, YUV_FORMATS

if TYPE_CHECKING:
    from onnxpost.spec.options import Options

# A portable graph, and static Matrix NMS, hold the IoU of every pair of their candidates.
MOST_PAIRED_CANDIDATES = 10_000
_FOLLOW_THE_DATA = {
    "fuse": "--fuse works on the anchors that pass, whose number {} forbids: drop one",
    "tile": "--tile runs a number of tiles that follows the frame, unlike {}: drop one",
}


def first_conflict(options: Options) -> str | None:
    layout = options.output_layout.conflicts
    of_layout = (reason for name, reason in layout.items() if getattr(options, name))
    return next(chain(of_layout, _of_shapes(options), _of_frames(options), _others(options)), None)


def _of_shapes(options: Options) -> Iterator[str]:
    flag = "--portable" if options.portable else "--static"
    for name, reason in _FOLLOW_THE_DATA.items():
        if options.fixed_shapes and getattr(options, name):
            yield reason.format(flag)
    if not options.portable:
        if options.static and options.nms_kind.algorithm == "matrix" and options.top_k is None:
            yield (
                "--static Matrix NMS compares a fixed number of candidates, and loses any beyond "
                "it: choose that number, as in --top-k 1000, or use another kind of NMS"
            )
        return
    if options.static:
        yield "--portable has fixed shapes already, and no Loop: drop --static"
    if options.batch == "any":
        yield "--portable fixes every shape: give --batch a number"
    if options.preprocess and not options.frame:
        yield "--portable fixes every shape: give the frames' size, as in --frame 1080,1920"
    if options.fit == "tight" and not options.frame:
        yield "--portable fixes every shape: give --size or --frame, or choose another --fit"
    if (options.top_k or 0) > MOST_PAIRED_CANDIDATES:
        yield f"--portable compares at most {MOST_PAIRED_CANDIDATES:,} candidates: lower --top-k"


def _of_frames(options: Options) -> Iterator[str]:
    first, last = PLANES[options.pixels][0], PLANES[options.pixels][-1]
    if options.preprocess and options.standalone:
        yield "--preprocess goes before the detector, which --standalone leaves out: drop one"
    if options.pixels != "rgb" and not options.preprocess:
        yield "--pixels describes the frames that --preprocess takes: add it, or use --channels"
    if options.rotate and not options.preprocess:
        yield "--rotate turns the frames that --preprocess takes: add it, or --frame"
    if options.yuv != "bt601" and options.pixels not in YUV_FORMATS:
        yield f"--yuv is for frames in YUV: add --pixels with one of {', '.join(YUV_FORMATS)}"
    if options.pitch and not options.frame:
        yield "--pitch needs the size of the picture in those rows: add --frame HEIGHT,WIDTH"
    height, width = options.frame or (0, 0)
    if height % last.down or width % last.across:
        yield f"{options.pixels} shares a colour between neighbouring pixels: give an even --frame"
    if options.pitch and options.pitch < (least := width * len(first.sample)):
        yield f"--pitch counts bytes, and a row of {options.pixels} has {least}: give that or more"
    if options.pitch and options.pixels == "i420" and options.pitch % 2:
        yield "the rows of i420's U and V are half as long as those of Y: give an even --pitch"
    if options.tile and options.tile % last.across:
        yield f"{options.pixels} frames are cut at even pixels: give an even --tile"


def _others(options: Options) -> Iterator[str]:
    if options.top_k is None and options.top_k_per != "image" and not options.portable:
        yield f"--top-k-per {options.top_k_per} says what --top-k counts within: add --top-k N"
    if len(dict(options.class_score)) < len(options.class_score):
        yield "--class-score names a class twice: give each one threshold"
    if options.standalone and (flag := "--fuse" * options.fuse or "--int8" * options.int8):
        yield f"{flag} rewrites the detector, which --standalone leaves out: drop one"
    if options.tile and options.nms == "none":
        yield "--tile finds objects in several tiles, and needs NMS to merge them: drop --nms"
    if options.tile and options.batch not in (None, 1):
        yield "--tile takes one frame at a time: leave out --batch"
