"""Data parallelism: the group of processes, and what they send each other in an update."""
