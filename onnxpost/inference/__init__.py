"""Running a finished model on images."""
