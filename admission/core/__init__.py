"""The types that every request passes through, and the rules, as pure functions. No I/O."""
