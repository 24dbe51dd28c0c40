"""Synthetic head outputs: tensors that hold objects whose boxes and scores are known."""
