"""The counter that five kinds of server share: through /tokenize, or in this process."""
