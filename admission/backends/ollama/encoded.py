"""Work on JSON objects that are encoded already. Parsed again, they would take far more memory."""


def merged(*objects: bytes) -> bytes:
    """Join encoded objects into one. Of two fields with one name, Ollama takes the later."""
    insides = [encoded.removeprefix(b"{").removesuffix(b"}") for encoded in objects]
    return b"{" + b",".join(inside for inside in insides if inside) + b"}"
