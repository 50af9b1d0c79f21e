"""The reference shim and its config, installed as `admission.shim` for the demo."""
