"""KServe's Hugging Face server."""
