"""What a reply says of the prompt's size and of how it ended, found as the reply passes."""

import json
import re
from functools import cache

# Inside a JSON string the quotes would be escaped, so generated text cannot match any of these.
_HIT_LIMIT = re.compile(
    rb'(?:reason|stop_type)":\s{0,8}"(?:length|max_tokens|max_output_tokens|limit)"'
)
_STREAM_ERROR = re.compile(rb'\n(?:event: ?error|error: |(?:data: ?)?\{"error":)')
_STREAM_END = re.compile(
    rb'\ndata: ?\[DONE\]|"(?:done|stop)":\s{0,8}true'
    rb'|"type":\s{0,8}"(?:message_stop|response\.completed|response\.incomplete)"'
)
_DECODER = json.JSONDecoder()
# Searching costs less in batches than for every chunk of a stream.
_BATCH_BYTES = 16384
_OVERLAP = 64
_KEPT = 2048
# Anthropic's input_tokens leaves out the cache, and Cohere's the images.
_BILLED_APART = ("cache_read_input_tokens", "cache_creation_input_tokens", "image_tokens")


@cache
def _bill_pattern(key: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%s":\s{0,8}[{\d]' % key.encode())


class ReplyScanner:
    """Reads plain JSON and streams alike, keeping little. The last bill is the reply's own."""

    def __init__(self, bill_key: str = "usage", *, streamed: bool = False) -> None:
        self._bill = _bill_pattern(bill_key)
        self._streamed = streamed
        self._pieces: list[bytes] = []
        self._size = 0
        self._carry = b"\n"
        self._earlier = self._latest = b""
        self._hit_limit = self._failed = self._ended = False

    @classmethod
    def bill_in(cls, reply: bytes, bill_key: str = "usage") -> int | None:
        scanner = cls(bill_key)
        scanner.feed(reply)
        return scanner.prompt_tokens()

    def feed(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > _BATCH_BYTES:
            self._search()

    def prompt_tokens(self) -> int | None:
        self._search()
        # An Anthropic stream may end on a usage that has only the output.
        return _prompt_tokens(self._latest) or _prompt_tokens(self._earlier)

    def hit_output_limit(self) -> bool:
        self._search()
        return self._hit_limit

    def finished(self) -> bool:
        """False for a stream that reported an error, or that stopped short of its last event."""
        self._search()
        return not self._streamed or (self._ended and not self._failed)

    def _search(self) -> None:
        if not self._pieces:
            return
        fresh = b"".join(self._pieces)
        self._pieces, self._size = [], 0
        if 0 < len(self._latest) < _KEPT:
            self._latest += fresh[:_KEPT]
        window = self._carry + fresh
        for match in self._bill.finditer(window):
            if match.end() > len(self._carry):
                start = match.end() - 1
                self._earlier, self._latest = self._latest, window[start : start + _KEPT]
        # Plain searches are many times quicker, and rule out nearly every batch.
        if b'"length"' in window or b'"max_' in window or b'"limit"' in window:
            self._hit_limit |= bool(_HIT_LIMIT.search(window))
        if self._streamed:
            self._failed |= b"error" in window and bool(_STREAM_ERROR.search(window))
            if any(word in window for word in (b"DONE", b"true", b"_stop", b"response.")):
                self._ended = self._ended or bool(_STREAM_END.search(window))
        self._carry = window[-_OVERLAP:]


def _prompt_tokens(found: bytes) -> int | None:
    if not found:
        return None
    try:
        bill, _ = _DECODER.raw_decode(found.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    if not isinstance(bill, dict):
        return bill if isinstance(bill, int) else None
    tokens = bill.get("prompt_tokens", bill.get("input_tokens"))
    if not isinstance(tokens, int):
        return None
    return tokens + sum(bill[name] for name in _BILLED_APART if isinstance(bill.get(name), int))
