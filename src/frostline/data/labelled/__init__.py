"""Labelled samples for any model: where they come from, and how they become its input."""
