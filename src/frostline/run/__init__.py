"""Run a `Job`: the training loop, the run's folder, resuming, verifying and the report."""
