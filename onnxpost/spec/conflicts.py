"""Options that cannot go together, each with the message that says why."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from onnxpost.spec.pixels import PLANES, YUV_FORMATS

if TYPE_CHECKING:
    from onnxpost.spec.options import Options

# A portable graph, and static Matrix NMS, hold the IoU of every pair of their candidates.
MOST_PAIRED_CANDIDATES = 10_000
_OF_LAYOUTS = {
    ("ultralytics", "preprocess"): "--layout ultralytics is for Ultralytics' predictor, which "
    "prepares images itself and cannot feed frames: drop --preprocess, or choose another layout",
    ("ultralytics", "require_thresholds"): "Ultralytics' predictor feeds no thresholds: drop "
    "--require-thresholds, or choose another layout",
    ("original", "preprocess"): "--layout original keeps the old model's inputs and coordinates, "
    "which --preprocess, --frame and --tile change: drop them, or choose another layout",
}


def conflicts(options: "Options") -> Iterator[str]:
    for (layout, switch), reason in _OF_LAYOUTS.items():
        if options.layout == layout and getattr(options, switch):
            yield reason

    flag = "--portable" if options.portable else "--static"
    if options.fixed_shapes and options.layout == "flat":
        yield f"the flat layout has a row for each detection, so it cannot be {flag}"
    if options.fixed_shapes and options.fuse:
        yield f"--fuse works on the anchors that pass, whose number {flag} forbids: drop one"
    if options.fixed_shapes and options.tile:
        yield f"--tile runs a number of tiles that follows the frame, unlike {flag}: drop one"
    if options.fit == "native" and (options.portable or options.size):
        yield "--fit native takes each frame's own size: for one size, give --size and --fit corner"
    if options.portable:
        if options.static:
            yield "--portable has fixed shapes already, and no Loop: drop --static"
        if options.batch == "any":
            yield "--portable fixes every shape: give --batch a number"
        if options.preprocess and not options.frame:
            yield "--portable fixes every shape: give the frames' size, as in --frame 1080,1920"
        if options.fit == "tight" and not options.frame:
            yield "--portable fixes every shape: give --size or --frame, or choose another --fit"
        if (options.top_k or 0) > MOST_PAIRED_CANDIDATES:
            yield f"--portable takes at most {MOST_PAIRED_CANDIDATES:,} candidates: lower --top-k"
    elif options.static and options.nms_kind.algorithm == "matrix" and options.top_k is None:
        yield (
            "--static Matrix NMS compares a fixed number of candidates, and loses any beyond it: "
            "choose that number, as in --top-k 1000, or use another kind of NMS"
        )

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
