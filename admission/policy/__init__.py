"""The rules, as pure functions: no I/O, and no knowledge of any wire format."""
