"""Every number that was chosen by trying it on real detectors."""

# A detection reproduces an expected one within these, which leave room for another resizing filter.
TWIN_IOU = 0.85
TWIN_SCORE = 0.1
TWIN_SHARE = 0.85  # of each side's detections, for the whole to count as reproduced
EXACT = 0.01  # scores this close come from the same anchor
