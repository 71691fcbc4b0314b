"""Describe and initialise parameters."""
