"""ONNX models as they are: loading, saving, walking and running them."""
