"""Work with other libraries: freeze inside their training loops, and log to their trackers."""
