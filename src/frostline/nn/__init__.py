"""Graph, layers and regularizers, and the means to read and hook a model's own modules."""
