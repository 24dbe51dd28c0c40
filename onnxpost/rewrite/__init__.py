"""The passes over a detector: each takes a model and gives a changed one."""
