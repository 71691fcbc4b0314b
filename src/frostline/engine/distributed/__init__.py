"""Share the training of one model among several processes."""
