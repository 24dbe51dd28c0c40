"""Comparing one run of a model with the reference."""
