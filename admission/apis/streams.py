"""Hold back the closing events of a stream, so that its usage can be checked before they go on.

A stream's usage comes last, and by then the answer has been sent. What can still be changed is how
the stream ends. So the events that tell a client "this answer is complete" wait here until the
last of them has come. All other events go on as soon as they are whole.
"""

import re

from admission.apis.replies import STREAM_END

# Inside a JSON string the quotes would be escaped, so generated text cannot match these.
_FINISH_REASON = re.compile(rb'"(?:finish|stop)_reason":\s{0,8}"')
# OpenAI's event with the usage, which follows the one with the finish reason.
_NO_CHOICES = re.compile(rb'"choices":\s{0,8}\[\]')
_BLANK_LINE = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\n")
# An event that has grown this large goes on unfinished, so that it cannot fill the memory.
_LARGEST_EVENT_BYTES = 16 * 1024 * 1024


class ClosingEvents:
    """Splits one stream into events, and keeps those that close it."""

    def __init__(self, *, one_per_line: bool) -> None:
        """Ollama's own streams have an event on each line. All others put a blank line between."""
        self._event_end = _LINE_END if one_per_line else _BLANK_LINE
        self._unfinished = bytearray()
        self._held: list[bytes] = []
        # The event that ends the stream is among those held.
        self.are_complete = False

    def feed(self, piece: bytes) -> bytes:
        """Take the next piece of the stream, and give all that may go to the client now."""
        ready: list[bytes] = []
        for event in self._whole_events(piece):
            if self.are_complete or STREAM_END.search(b"\n" + event):
                self._held.append(event)
                self.are_complete = True
            elif len(self._held) == 1 and _NO_CHOICES.search(event):
                self._held.append(event)
            elif _FINISH_REASON.search(event):
                ready += self.take()  # another choice had finished before this one
                self._held.append(event)
            else:
                ready += self.take()
                ready.append(event)
        return b"".join(ready)

    def finish(self) -> bytes:
        """Note that the stream has ended, perhaps with no line end. It gives what `feed` does."""
        last_event = bytes(self._unfinished)
        self._unfinished.clear()
        is_closing = STREAM_END.search(b"\n" + last_event) or _FINISH_REASON.search(last_event)
        if not self._held and not is_closing:
            return last_event
        self._held.append(last_event)
        self.are_complete = True
        return b""

    def take(self) -> list[bytes]:
        """Give up the events that are held."""
        held = self._held
        self._held = []
        self.are_complete = False
        return held

    def _whole_events(self, piece: bytes) -> list[bytes]:
        buffer = self._unfinished
        # A blank line may have begun in the last two bytes of the piece before.
        search_from = max(len(buffer) - 2, 0)
        buffer += piece
        ends = [found.end() for found in self._event_end.finditer(buffer, search_from)]
        if not ends and len(buffer) > _LARGEST_EVENT_BYTES:
            ends = [len(buffer)]
        events = []
        start = 0
        for end in ends:
            events.append(bytes(buffer[start:end]))
            start = end
        del buffer[:start]
        return events
