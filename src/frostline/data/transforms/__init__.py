"""Preprocess and augment images. An augmentation is called as `transform(sample, rng)`."""
