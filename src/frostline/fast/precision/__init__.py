"""Compute frozen layers in a lower precision, under autocast or by `FrozenPrecision`.

Weights are converted once, and the stored ones are only read. No scale is ever shared between
samples, and a layer's function follows from its weights and its calibration alone, so it is the
same whichever path reaches the layer.
"""
