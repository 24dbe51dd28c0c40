"""Joining the exported networks of a two-stage detector into one model."""
