"""The graph builder: `Graph`, `Value`, and writing them as ONNX protos."""
