"""llama.cpp's server: how it reads a body, and the two calls that count one."""
