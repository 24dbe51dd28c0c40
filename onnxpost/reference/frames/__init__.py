"""From camera frames to a detector's input, and back."""
