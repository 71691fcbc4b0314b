"""The fast path records frozen work in a trace, rewrites it by passes, and then evaluates it."""
