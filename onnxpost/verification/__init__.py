"""Proving a spliced model against the reference."""
