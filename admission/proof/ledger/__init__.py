"""The ledger: its format, how it is written, and what its lines add up to."""
