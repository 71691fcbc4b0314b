"""Run, check, save and explain the training step."""
