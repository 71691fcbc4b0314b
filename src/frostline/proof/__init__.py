"""Show what has changed, through the ledger, the probe, `diff` and the audit."""
