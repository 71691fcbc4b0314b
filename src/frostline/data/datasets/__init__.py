"""Read labelled samples from folders, lists, databases, tables and PyTorch data sets."""
