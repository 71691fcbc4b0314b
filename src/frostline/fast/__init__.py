"""The fast path: frozen work is recorded, fused and run in slices."""
