"""Digests, the ledger, the probe and diff."""
