"""Comparing models by their structure, and detections whatever their order."""
