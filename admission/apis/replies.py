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
# An API that can give several answers in one reply has one of these for each.
_ANSWER_END = re.compile(rb'"(?:finish_reason|stop_type)":\s{0,8}"(\w{1,32})"')
_AT_A_LIMIT = (b"length", b"limit")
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
# So much of a batch is searched again with the next, for a match that spans the two.
_OVERLAP_BYTES = 64
# Any further answers of one reply go uncounted, so that an endless one takes no memory.
_MOST_ANSWERS = 65536
# No usage is longer.
_USAGE_BYTES = 2048
# Parsing holds up every other request, so a larger reply is judged by its two ends.
_PARSED_BYTES = 256 * 1024
# One piece that inflates to more than this is a bomb, and the rest of its reply is not read.
_MOST_INFLATED = 64 << 20
# Anthropic's input_tokens leaves out the cache, and Cohere's the images.
_REPORTED_APART = ("cache_read_input_tokens", "cache_creation_input_tokens", "image_tokens")
# Plain searches for these are many times quicker than the patterns, and rule out most batches.
_HINTS_OF_A_LIMIT = (b'"length"', b'"max_', b'"limit"')
_HINTS_OF_AN_ANSWER = (b'_reason":"', b'_reason": "', b"stop_type")
_HINTS_OF_AN_END = (b"DONE", b"true", b"_stop", b"response.")


@dataclass(frozen=True, slots=True)
class Answered:
    """A reply that held an answer, and came to its end."""

    usage: int | None
    # How many answers it lists, which is 0 in an API that has only one.
    answers: int = 0
    # The positions of those that stopped at their output limit.
    stopped: tuple[int, ...] = ()
    output_tokens: int | None = None


class ReplyScanner:
    """Searches a reply's bytes as they pass, whether plain JSON or a stream, compressed or not.

    It parses next to nothing. A tool's input may hold a `usage`, so the last one is the reply's.
    """

    def __init__(self, api: Api, *, streamed: bool = False, encoding: str = "") -> None:
        self._api = api
        self._usage_pattern = re.compile(rb'"%s":\s{0,8}[{\d]' % api.usage_key.encode())
        self._streamed = streamed
        self._decoder = Decoder(encoding) if encoding in ENCODINGS else None

        self._unsearched = bytearray()
        self._searched_bytes = 0
        # The start of the reply, and the end of what has been searched.
        self._head = b""
        self._tail = b"\n"
        # The bytes from the start of the last two values of the usage key.
        self._latest_usage = b""
        self._earlier_usage = b""

        self._answers = 0
        self._stopped: list[int] = []
        self._hit_limit = False
        self._failed = False
        self._has_event = False
        self._has_last_event = False

    def feed(self, piece: bytes) -> None:
        """Take the next piece of the reply."""
        if self._decoder is None:
            self._take(piece)
        elif not self._failed:
            self._take_compressed(piece, self._decoder)

    def usage(self) -> int | None:
        """Give the prompt's tokens, as the reply has reported them so far."""
        self._search()
        # An Anthropic stream may end on a usage that has only the output.
        return _prompt_tokens(self._latest_usage) or _prompt_tokens(self._earlier_usage) or None

    def answered(self) -> Answered | None:
        """Describe the answer. There is none in an error, a page, or a stream that broke off."""
        usage = self.usage()
        if self._streamed:
            is_whole = self._has_event and self._has_last_event
        else:
            is_whole = self._is_answer(has_usage=usage is not None)
        if self._failed or not is_whole:
            return None
        output = _OUTPUT.search(self._latest_usage)
        stopped = tuple(self._stopped)
        if self._hit_limit and not self._answers:
            stopped = (0,)
        return Answered(usage, self._answers, stopped, int(output[1]) if output else None)

    def _is_answer(self, *, has_usage: bool) -> bool:
        if self._searched_bytes > _PARSED_BYTES:
            has_key = any(encode(key) in self._head for key in self._api.answer_keys)
            opening = self._head.lstrip()[:1]
            is_closed = _ENDS.get(opening) == self._tail.rstrip()[-1:]
            return is_closed and (has_usage or has_key)
        try:
            parsed = json.loads(self._head.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            return False
        if not parsed:
            return False
        # llama.cpp answers several prompts with a list.
        replies = parsed if isinstance(parsed, list) else [parsed]
        return all(self._holds_an_answer(reply, has_usage) for reply in replies)

    def _holds_an_answer(self, reply: object, has_usage: bool) -> bool:
        if not isinstance(reply, dict) or reply.get("error"):
            return False
        return has_usage or any(key in reply for key in self._api.answer_keys)

    def _take_compressed(self, piece: bytes, decoder: Decoder) -> None:
        inflated_bytes = 0
        try:
            for inflated in decoder.feed(piece):
                self._take(inflated)
                inflated_bytes += len(inflated)
                if inflated_bytes > _MOST_INFLATED:
                    self._failed = True
                    return
        except CORRUPT:
            self._failed = True

    def _take(self, piece: bytes) -> None:
        self._unsearched += piece
        if len(self._unsearched) > _BATCH_BYTES:
            self._search()

    def _search(self) -> None:
        fresh = bytes(self._unsearched)
        self._unsearched.clear()
        self._searched_bytes += len(fresh)
        if not self._streamed:
            self._head += fresh[: _PARSED_BYTES - len(self._head)]
        if 0 < len(self._latest_usage) < _USAGE_BYTES:
            self._latest_usage += fresh[:_USAGE_BYTES]  # it may have been cut by a batch's end

        batch = self._tail + fresh
        for match in self._usage_pattern.finditer(batch):
            is_new = match.end() > len(self._tail)
            if is_new:
                start = match.end() - 1
                self._earlier_usage = self._latest_usage
                self._latest_usage = batch[start : start + _USAGE_BYTES]
        if _has_any(batch, _HINTS_OF_A_LIMIT) and _HIT_LIMIT.search(batch):
            self._hit_limit = True
        if _has_any(batch, _HINTS_OF_AN_ANSWER):
            self._search_answers(batch)
        if self._streamed:
            self._search_events(batch)
        self._tail = batch[-_OVERLAP_BYTES:]

    def _search_answers(self, batch: bytes) -> None:
        for match in _ANSWER_END.finditer(batch):
            is_new = match.end() > len(self._tail)
            if is_new and self._answers < _MOST_ANSWERS:
                if match[1] in _AT_A_LIMIT:
                    self._stopped.append(self._answers)
                self._answers += 1

    def _search_events(self, batch: bytes) -> None:
        if b"{" in batch:
            self._has_event = True
        if b"error" in batch and _STREAM_ERROR.search(batch):
            self._failed = True
        if _has_any(batch, _HINTS_OF_AN_END) and STREAM_END.search(batch):
            self._has_last_event = True


def usage_in(reply: JsonObject, api: Api) -> int | None:
    """Give the prompt's tokens in the parsed reply to a call of the proxy's own."""
    scanner = ReplyScanner(api)
    scanner.feed(encode(reply))
    answered = scanner.answered()
    return answered.usage if answered else None


def _has_any(batch: bytes, hints: tuple[bytes, ...]) -> bool:
    return any(hint in batch for hint in hints)


def _prompt_tokens(from_usage_on: bytes) -> int | None:
    """Read the value of a usage key, which is a number or an object."""
    if not from_usage_on:
        return None
    try:
        usage, _ = _DECODER.raw_decode(from_usage_on.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    if isinstance(usage, int):
        return usage
    if not isinstance(usage, dict):
        return None
    tokens = usage.get("prompt_tokens", usage.get("input_tokens"))
    if not isinstance(tokens, int):
        return None
    further = [usage.get(name) for name in _REPORTED_APART]
    return tokens + sum(number for number in further if isinstance(number, int))
