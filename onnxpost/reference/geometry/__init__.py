"""Box formats and overlaps."""
