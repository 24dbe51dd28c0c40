"""The checks for each type of model. Each is a function that takes a `Driver`."""
