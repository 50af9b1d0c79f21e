"""Parse a decision's body, and note the values that parsing itself drops.

Where a key occurs twice in one object, every server keeps only the later value. No rendering can
show that, since the earlier one is gone before any code sees the request.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from admission.apis.decisiontexts import is_text_field, lost_text
from admission.apis.texts import Path, values_in
from admission.core.jsonbody import JsonObject, parse_object
from admission.core.unread import Unread

_EMPTY_VALUES: tuple[object, ...] = (None, "", [], {})
_ADVICE = "Its key occurs twice, and only the later value is read, so give each key once"


class DecisionBody(dict[str, Any]):
    """A parsed decision, with the texts that were lost on the way."""

    def __init__(self, fields: JsonObject, lost: Iterable[Unread]) -> None:
        super().__init__(fields)
        self.lost = list(lost)


class _WithRepeats(dict[str, Any]):
    """An object in which a later value has displaced a different one."""

    def __init__(self, fields: JsonObject, repeated_keys: list[str]) -> None:
        super().__init__(fields)
        self.repeated_keys = repeated_keys


def parse_decision(raw: bytes) -> DecisionBody:
    """Parse a body as JSON, or raise."""
    has_repeats = False

    def make_object(pairs: list[tuple[str, Any]]) -> JsonObject:
        nonlocal has_repeats
        fields = dict(pairs)
        if len(fields) == len(pairs):
            return fields
        has_repeats = True
        displaced = [key for key, value in pairs if value not in (fields[key], *_EMPTY_VALUES)]
        return _WithRepeats(fields, displaced)

    body = parse_object(raw, make_object)
    if not has_repeats:
        return DecisionBody(body, lost=())
    paths = filter(is_text_field, _repeats_in(body))
    lost = [lost_text(path, _ADVICE) for path in paths]
    return DecisionBody(body, lost)


def lost_in_parsing(body: JsonObject) -> list[Unread]:
    """List the texts that a body lost as it was parsed. One of the proxy's own has lost none."""
    return body.lost if isinstance(body, DecisionBody) else []


def _repeats_in(body: JsonObject) -> Iterator[Path]:
    for path, value in values_in(body, ()):
        if isinstance(value, _WithRepeats):
            for key in value.repeated_keys:
                yield (*path, key)
