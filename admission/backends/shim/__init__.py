"""The decision shim: its file, its limits, when it cuts, and what its replies admit to."""
