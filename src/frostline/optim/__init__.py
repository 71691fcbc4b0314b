"""Apply updates, and keep the optimizers' state by parameter name."""
