"""vLLM: how it is recognised, how its releases differ, and how its pooling models count."""
