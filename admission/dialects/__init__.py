"""How each API spells a request and an error, and which path belongs to which."""
