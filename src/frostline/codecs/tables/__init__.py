"""Read tables of any format, with random access to their rows."""
