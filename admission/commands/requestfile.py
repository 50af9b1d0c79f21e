"""Read a JSON Lines file of requests, and tell which API each line is for."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from admission.compression import CORRUPT, OPENERS
from admission.errors import BadSetting, Code, Refusal, invalid
from admission.jsonbody import JsonObject, parse_object

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# How UTF-16, gzip and zstd begin.
_NOT_TEXT = (b"\xff\xfe", b"\xfe\xff", b"{\0", b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "output_config"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "image", "document")
_RESPONSES_FIELDS = {
    "instructions",
    "max_output_tokens",
    "tools",
    "reasoning",
    "truncation",
    "store",
}
_EMBEDDINGS_FIELDS = {"encoding_format", "dimensions"}


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    body: bytes
    custom_id: Any = None


class RequestFile:
    def __init__(self, name: str, stored: IO[bytes], text: IO[bytes]) -> None:
        self.name = name
        self._stored = stored
        self._text = text
        self.size = Path(name).stat().st_size if name != "-" and stored.seekable() else None

    @property
    def position(self) -> int:
        return self._stored.tell() if self.size else 0

    def lines(self, limit: int) -> Iterator[tuple[int, bytes | Refusal]]:
        """Each line that is not blank, with its number. A line over `limit` is never held whole."""
        number = 0
        while line := self._readline(limit + len(b"\r\n")):
            number += 1
            if number == 1 and line.startswith(_NOT_TEXT):
                raise BadSetting(
                    f"{self.name} is not UTF-8 text; save it as UTF-8, or, if it is compressed, "
                    f"give it a name that ends in {' or '.join(OPENERS)}"
                )
            if len(line.rstrip(b"\r\n")) > limit:
                while line and not line.endswith(b"\n"):
                    line = self._readline(limit)
                message = f"The line is over {limit} bytes (--max-body-bytes)."
                yield number, Refusal(Code.BODY_TOO_LARGE, message)
            elif line := line.removeprefix(_BYTE_ORDER_MARK).strip():
                yield number, line

    def _readline(self, limit: int) -> bytes:
        try:
            return self._text.readline(limit)
        except CORRUPT as error:
            raise BadSetting(f"cannot read {self.name}: {error}") from None


@contextmanager
def open_requests(name: str) -> Iterator[RequestFile]:
    with ExitStack() as stack:
        try:
            stored = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise BadSetting(f"cannot read {name}: {error.strerror}") from None
        opener = OPENERS.get(Path(name).suffix.lower())
        yield RequestFile(name, stored, stack.enter_context(opener(stored)) if opener else stored)


def read_item(line: bytes, given_path: str | None) -> Item:
    body = parse_object(line)
    if "url" in body and "body" in body:
        try:
            path = urlsplit(str(body["url"])).path
        except ValueError:
            raise invalid("`url` is not a route.", "url") from None
        return Item(path, json.dumps(body["body"]).encode(), body.get("custom_id"))
    return Item(given_path or _path_by_shape(body), line)


def _path_by_shape(body: JsonObject) -> str:
    if "questions" in body or "state" in body:
        return "/v1/decisions" if "input" in body else "/v1/systemone"
    if "messages" in body:
        return _messages_path(body)
    if "prompt" in body:
        return "/v1/completions"
    if "input" not in body:
        raise invalid("The line has no `state`, `messages`, `prompt` or `input`.")
    given = body["input"]
    if body.keys() & _RESPONSES_FIELDS or _objects(given):
        return "/v1/responses"
    if body.keys() & _EMBEDDINGS_FIELDS or isinstance(given, list):
        return "/v1/embeddings"
    raise invalid("A bare `input` suits /v1/responses and /v1/embeddings; choose with --route.")


def _messages_path(body: JsonObject) -> str:
    messages = body["messages"]
    if isinstance(messages, list) and messages and isinstance(messages[0], list):
        return "/v1/chat/completions/batch"
    blocks = [block for message in _objects(messages) for block in _objects(message.get("content"))]
    anthropic = (
        body.keys() & _ANTHROPIC_FIELDS
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "/v1/messages" if anthropic else "/v1/chat/completions"


def _objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
