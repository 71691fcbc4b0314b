"""Nets as files."""
