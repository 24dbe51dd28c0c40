"""Measuring detections against labels, and searching the suppression's settings."""
