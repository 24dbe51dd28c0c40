"""Every number that was chosen by trying it on real detectors."""

# How much is tried.
FEW_PICTURES = 2  # show most detectors to be what they seem
FEW = 3  # photos that rank hypotheses at first, readings that go on, and classes kept of an anchor
MOST_PHOTOS = 16
FINALISTS = 64  # of the readings that are put together from parts, measured in full
NEIGHBOURS = 12  # anchors that see one object; so many of the best are decoded for each
MOST_ROWS = 512  # of all pictures, that are compared with each other
ROUNDS = 4  # of anything that is solved step by step

# The score of a hypothesis is its likelihood times DISCOUNT to the power of its prior cost.
DISCOUNT = 0.9
SLIGHT = 0.25  # the cost of a difference from a family that exporters often make; others cost 1
SEVERE = 3  # the cost of an objection that is more than a doubt
MARGIN = 1.02  # by this factor a hypothesis must beat its rivals,
SIGMAS = 3  # and by so many standard errors

# Agreement with known boxes, or between two views of a subject, as an IoU.
GOOD = 0.92  # no other reading need be tried
FLOOR = 0.7  # below this nothing is confirmed, and below 1 - FLOOR boxes are nonsense
LOOSE = 0.8  # as good as any on a drawing, since detectors differ in where they let a face end
ENOUGH = 5  # confident boxes, for a measurement to count
CONFIDENT = 0.25  # the score of such a box
NEAR = 0.12  # of a box's side: the distance between two points that are meant to be the same

# A detection reproduces an expected one within these, so NMS may pick a neighbouring anchor.
TWIN_IOU = 0.85
TWIN_SCORE = 0.1
CLOSE = 0.03  # a typical score is no farther off under the owner's own preparation, even in int8
EXACT = 0.01  # what rounding alone does to a score or an IoU

# Values and weights.
MOST = 0.85  # the share of rows or of detections that makes a rule
RARE = 0.1  # the probability of an object at a typical anchor is below this
FAR = 4  # in sides of the image or of a box
MANY_ROWS = 50  # a pattern in so many is no chance
MOST_QUERIES = 1500  # a head with more rows needs NMS
# A model with less stands in for a detector, and is shown no pictures.
FEWEST_LAYERS, FEWEST_WEIGHTS = 8, 10_000
FILTER_NORM = 0.11  # first filters below half of this saw values up to 255, and above twice it not
