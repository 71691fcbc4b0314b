"""Export nets to files."""
