"""The feature cache stores the outputs of the frozen part, so each sample is computed once."""
