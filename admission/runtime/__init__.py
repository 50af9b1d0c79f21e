"""Threads, the log, the HTTP client, and every call that differs by platform."""
