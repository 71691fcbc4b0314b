"""Bytes and text to plain data and back."""
