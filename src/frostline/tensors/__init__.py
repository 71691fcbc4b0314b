"""Tell how a tensor is stored, what its bytes are, and whether they have changed."""
