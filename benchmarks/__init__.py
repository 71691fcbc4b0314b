"""Speed measurements. Run `make bench` with nothing else running."""
