"""This package holds `Graph`, layers and regularizers, and tools to trace and hook modules."""
