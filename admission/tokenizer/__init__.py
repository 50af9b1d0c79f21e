"""Counting tokens in this process."""
