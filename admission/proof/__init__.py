"""Proof that a run was whole: data sets, the ledger and its report."""
