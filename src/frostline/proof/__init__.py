"""Show what has changed, through the ledger, the probe, `diff`, a published base and the audit."""
