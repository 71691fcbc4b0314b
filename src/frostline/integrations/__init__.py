"""Freeze parts of a model inside the training loops of other libraries."""
