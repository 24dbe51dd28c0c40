"""The classes of the public data sets, which detectors without names are mostly trained on."""

UNUSED = "-"
# By category id. Eleven of the 91 ids were never labelled.
_COCO = """
    -, person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
    fire hydrant, -, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant,
    bear, zebra, giraffe, -, backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis,
    snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
    tennis racket, bottle, -, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich,
    orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, -,
    dining table, -, -, toilet, -, tv, laptop, mouse, remote, keyboard, cell phone, microwave,
    oven, toaster, sink, refrigerator, -, book, clock, vase, scissors, teddy bear, hair drier,
    toothbrush
"""
COCO_91 = tuple(name.strip() for name in _COCO.split(","))
COCO_80 = tuple(name for name in COCO_91 if name != UNUSED)
# By the number of columns that are not a declared background.
COCO_LAYOUTS = {80: COCO_80, 90: COCO_91[1:], 91: COCO_91}

_VOC = """
    aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
    pottedplant sheep sofa train tvmonitor
"""
VOC_20 = tuple(_VOC.split())
# Pascal VOC's and Darknet's words for COCO's classes.
SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}

BUILT_IN = {"coco80": COCO_80, "coco91": COCO_91, "voc20": VOC_20}
