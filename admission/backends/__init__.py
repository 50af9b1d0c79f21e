"""The servers that can be behind the proxy: one folder for each kind, and the watch on them."""
