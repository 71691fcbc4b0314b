"""Watch anybody's training loop, change nothing, and report what looked frozen and was not."""
