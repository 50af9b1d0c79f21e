"""Whether a reply is an answer, and what it says of the prompt's size, found as it passes."""

import json
import re
from dataclasses import dataclass

from admission.apis.compression import CORRUPT, ENCODINGS, Decoder
from admission.core.api import Api
from admission.core.jsonbody import JsonObject, encode

# Inside a JSON string the quotes would be escaped, so generated text cannot match any of these.
_HIT_LIMIT = re.compile(
    rb'(?:reason|stop_type)":\s{0,8}"(?:length|max_tokens|max_output_tokens|limit)"'
)
_OUTPUT = re.compile(rb'"(?:completion_tokens|output_tokens|eval_count)":\s{0,8}(\d{1,12})')
_STREAM_ERROR = re.compile(rb'\n(?:event: ?error|error: |(?:data: ?)?\{"error":)')
STREAM_END = re.compile(
    rb'\ndata: ?\[DONE\]|"(?:done|stop)":\s{0,8}true'
    rb'|"type":\s{0,8}"(?:message_stop|response\.completed|response\.incomplete)"'
)
_ENDS = {b"{": b"}", b"[": b"]"}
_DECODER = json.JSONDecoder()
# Searching costs less in batches than for every chunk of a stream.
_BATCH_BYTES = 16384
_OVERLAP = 64
_KEPT = 2048
# Parsing holds up every other request, so a larger reply is judged by its two ends.
_PARSED_BYTES = 256 * 1024
# One piece that inflates to more than this is a bomb, and the rest of its reply is not read.
_MOST_INFLATED = 64 << 20
# Anthropic's input_tokens leaves out the cache, and Cohere's the images.
_BILLED_APART = ("cache_read_input_tokens", "cache_creation_input_tokens", "image_tokens")


@dataclass(frozen=True, slots=True)
class Answered:
    """A reply that held an answer, and came to its end."""

    usage: int | None
    hit_output_limit: bool
    output_tokens: int | None = None


class ReplyScanner:
    """Reads plain JSON and streams alike, compressed or not. The last bill is the reply's own."""

    def __init__(self, api: Api, *, streamed: bool = False, encoding: str = "") -> None:
        self._api = api
        self._bill = re.compile(rb'"%s":\s{0,8}[{\d]' % api.usage_key.encode())
        self._streamed = streamed
        self._decoder = Decoder(encoding) if encoding in ENCODINGS else None
        self._pieces: list[bytes] = []
        self._waiting = self._size = 0
        self._carry = b"\n"
        self._head = self._earlier = self._latest = b""
        self._hit_limit = self._failed = self._ended = self._has_event = False

    def feed(self, piece: bytes) -> None:
        if self._decoder is None:
            return self._take(piece)
        most = self._size + _MOST_INFLATED
        try:
            for inflated in () if self._failed else self._decoder.feed(piece):
                self._take(inflated)
                if self._size > most:
                    raise EOFError
        except CORRUPT:
            self._failed = True

    def usage(self) -> int | None:
        self._search()
        # An Anthropic stream may end on a usage that has only the output.
        return _prompt_tokens(self._latest) or _prompt_tokens(self._earlier) or None

    def answered(self) -> Answered | None:
        """None for an error, for a page, and for a stream that stopped short of its last event."""
        bill = self.usage()
        found = _OUTPUT.search(self._latest)
        output = int(found[1]) if found else None
        whole = (self._ended and self._has_event) if self._streamed else self._is_answer(bill)
        return Answered(bill, self._hit_limit, output) if whole and not self._failed else None

    def _is_answer(self, bill: int | None) -> bool:
        if self._size > _PARSED_BYTES:
            named = any(b'"%s"' % key.encode() in self._head for key in self._api.answer_keys)
            closed = _ENDS.get(self._head.lstrip()[:1]) == self._carry.rstrip()[-1:]
            return closed and bool(bill or named)
        try:
            parsed = json.loads(self._head.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            return False
        # llama.cpp answers several prompts with a list.
        return bool(parsed) and all(
            isinstance(one, dict)
            and not one.get("error")
            and (bill or any(key in one for key in self._api.answer_keys))
            for one in (parsed if isinstance(parsed, list) else [parsed])
        )

    def _take(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._waiting += len(piece)
        if self._waiting > _BATCH_BYTES:
            self._search()

    def _search(self) -> None:
        fresh = b"".join(self._pieces)
        self._pieces, self._waiting, self._size = [], 0, self._size + len(fresh)
        if not self._streamed and (room := _PARSED_BYTES - len(self._head)) > 0:
            self._head += fresh[:room]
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
            self._has_event |= b"{" in window
            self._failed |= b"error" in window and bool(_STREAM_ERROR.search(window))
            if any(word in window for word in (b"DONE", b"true", b"_stop", b"response.")):
                self._ended = self._ended or bool(STREAM_END.search(window))
        self._carry = window[-_OVERLAP:]


def usage_in(reply: JsonObject, api: Api) -> int | None:
    """For the reply to a call of the proxy's own."""
    scanner = ReplyScanner(api)
    scanner.feed(encode(reply))
    answered = scanner.answered()
    return answered.usage if answered else None


def _prompt_tokens(found: bytes) -> int | None:
    try:
        bill = _DECODER.raw_decode(found.decode(errors="replace"))[0] if found else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(bill, dict):
        return bill if isinstance(bill, int) else None
    tokens = bill.get("prompt_tokens", bill.get("input_tokens"))
    if not isinstance(tokens, int):
        return None
    return tokens + sum(bill[name] for name in _BILLED_APART if isinstance(bill.get(name), int))
