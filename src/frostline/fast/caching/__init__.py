"""The feature cache: what crosses from the frozen part into the rest, computed once a sample."""
