"""Evidence of what changed: digests, the ledger, the probe, diff and the audit."""
