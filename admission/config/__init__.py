"""The settings, where they come from, and the hardware's shapes."""
