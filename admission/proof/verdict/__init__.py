"""From a ledger and its data to rows, checks and a report. checks.py says what whole means."""
