"""Files, images, progress bars and the text of messages."""
