"""From a detector's output tensors to boxes, scores and keypoints."""
