"""Explain what each layer does at a step, why, and at what cost."""
