"""Work on the host: making it ready, finding its head, and appending our graph."""
