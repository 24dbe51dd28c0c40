"""Building the post-processing that a recipe describes, and appending it to a detector."""
