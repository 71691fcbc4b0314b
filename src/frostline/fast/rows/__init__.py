"""Compute only those rows of a transformer's activations that its result depends on.

A row is one token of one sample. The model's code runs as written, on tensors that have a shape
and no values. When a value is read, the rows that it needs are followed back through the recorded
calls. That leaves out padding, rows that nothing reads, and all but one of rows that are equal.
"""
