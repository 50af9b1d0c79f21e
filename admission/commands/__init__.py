"""The commands other than serving."""
