"""How vLLM reads the body of each of its APIs."""
