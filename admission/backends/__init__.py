"""The servers that can be behind the proxy: one module for each kind, and the watch on them."""
