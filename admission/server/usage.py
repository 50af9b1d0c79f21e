"""Find the billed prompt tokens in a reply as it passes, keeping only a few bytes of it."""

import json
import re

# Inside a JSON string the quotes would be escaped, so generated text cannot match.
_USAGE = re.compile(rb'"usage":\s{0,8}\{')
_DECODER = json.JSONDecoder()
_OVERLAP = 20
_KEPT = 2048
# Anthropic's input_tokens leaves these out.
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")


class UsageScanner:
    """Reads plain JSON and event streams alike. The last usage object is the reply's own."""

    __slots__ = ("_carry", "_earlier", "_latest")

    def __init__(self) -> None:
        self._carry = self._earlier = self._latest = b""

    def feed(self, chunk: bytes) -> None:
        if 0 < len(self._latest) < _KEPT:
            self._latest += chunk[:_KEPT]
        window = self._carry + chunk
        for match in _USAGE.finditer(window):
            if match.end() > len(self._carry):
                start = match.end() - 1
                self._earlier, self._latest = self._latest, window[start : start + _KEPT]
        self._carry = window[-_OVERLAP:]

    def prompt_tokens(self) -> int | None:
        # An Anthropic stream may end on a usage that has only the output.
        return _prompt_tokens(self._latest) or _prompt_tokens(self._earlier)


def _prompt_tokens(found: bytes) -> int | None:
    if not found:
        return None
    try:
        usage, _ = _DECODER.raw_decode(found.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    tokens = usage.get("prompt_tokens", usage.get("input_tokens"))
    if not isinstance(tokens, int):
        return None
    return tokens + sum(usage[name] for name in _CACHED if isinstance(usage.get(name), int))
