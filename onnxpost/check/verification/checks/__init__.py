"""The checks for each type of model."""
