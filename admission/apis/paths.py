"""A path is matched as the server behind will match it, or more widely."""

import posixpath
from urllib.parse import unquote


def normalised(raw_path: str) -> str:
    """Wider than any server, which would answer 404 to most of what this folds together."""
    return posixpath.normpath(unquote(raw_path).rstrip())


def matches(pattern: str, raw_path: str, path: str) -> bool:
    """`path` is the normalised one. Its end is matched, since a server may have any prefix."""
    if pattern.endswith("*"):
        # A server that matches by the start does so undecoded, once it has folded leading slashes.
        return f"/{raw_path.lstrip('/')}".startswith(pattern[:-1])
    return path.endswith(pattern)
