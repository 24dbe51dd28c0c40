"""Selecting candidates, and each kind of NMS."""
