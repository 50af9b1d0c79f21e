"""Ollama: how it reads a body, and the preflight that counts one."""
