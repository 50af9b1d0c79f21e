"""How each API spells a request, a bill and an error."""
