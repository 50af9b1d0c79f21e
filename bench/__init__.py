"""Measurements: `make bench` and `make soak`. Linux only, and on loopback only."""
