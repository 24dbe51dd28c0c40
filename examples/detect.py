"""python detect.py detector.onnx photo.jpg, for a model attached with --preprocess."""

import sys

import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
photo = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
boxes, scores, labels, count = session.run(
    ["boxes", "scores", "labels", "count"], {"image": [photo]}
)
for row in range(count[0]):
    print(labels[0, row], f"{scores[0, row]:.3f}", *(f"{x:.1f}" for x in boxes[0, row]))
