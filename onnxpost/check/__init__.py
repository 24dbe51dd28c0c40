"""Comparing a model with the reference, with another model, or with labels."""
