"""Image readers and augmentation."""
