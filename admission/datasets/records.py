"""Make a request of each row of a data set. `check` and `report --against` share this reading."""

import json
import string
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from admission.backends.kinds import known_api
from admission.core.errors import BadSetting, Refusal, invalid
from admission.core.jsonbody import JsonObject, leaves
from admission.datasets import shapes

# The key of the request in each provider's batch file, and the route that the key implies.
_WRAPPERS = {"body": None, "params": "/v1/messages", "request": None, "modelInput": None}
# The fields in which an API takes one text.
_CARRIERS = ("messages", "prompt", "input", "texts")
_MAY_BE_EMPTY = ("prompt", "input", "state", "query")
_ID_FIELDS = ("custom_id", "recordId", "key", "id")
# An ignored field is named if it has this many characters, or a fifth of it and more than is read.
_LARGE_CHARS = 1000


@dataclass(frozen=True, slots=True)
class Record:
    number: int
    id: Any = None
    # These are None where the row makes no request, and `fault` then says why.
    path: str | None = None
    body: JsonObject | None = None
    fault: Refusal | None = None
    # The fields of the body that the model reads.
    content: tuple[str, ...] = ()
    # The large fields of the row that it does not read, with their characters.
    ignored: tuple[tuple[str, int], ...] = ()


class Reading:
    def __init__(
        self, route: str | None = None, template: str | None = None, id_field: str | None = None
    ) -> None:
        self.route = route
        self._id_field = id_field
        self._pieces = None if template is None else _parse_template(template)

    def record(self, number: int, row: JsonObject | Refusal) -> Record:
        if isinstance(row, Refusal):
            return Record(number, fault=row)
        names = (self._id_field,) if self._id_field else _ID_FIELDS
        found = next((row[name] for name in names if row.get(name) is not None), None)
        try:
            if self._id_field and self._id_field not in row:
                raise _lacks(row, self._id_field, "--id-field")
            path, body, unread = self._from_template(row) if self._pieces else self._as_given(row)
        except Refusal as fault:
            return Record(number, found, fault=fault.detached())
        api = known_api(path)
        content = api.content if api else tuple(body)
        unread |= {name: value for name, value in body.items() if name not in content}
        return Record(number, found, path, body, None, content, _large(unread, body, content))

    def _as_given(self, row: JsonObject) -> tuple[str, JsonObject, JsonObject]:
        wrapper = next((name for name in _WRAPPERS if isinstance(row.get(name), dict)), None)
        if wrapper is None or row.keys() & {"messages", "prompt", "input", "state"}:
            # An empty cell of a table is no value.
            kept = {
                name: value for name, value in row.items() if value != "" or name in _MAY_BE_EMPTY
            }
            body = shapes.restated(kept)
            return self.route or shapes.path_of(body), body, {}
        body = shapes.restated(row[wrapper])
        path = _path_in(row) or self.route or _WRAPPERS[wrapper] or shapes.path_of(body)
        return path, body, {name: value for name, value in row.items() if name != wrapper}

    def _from_template(self, row: JsonObject) -> tuple[str, JsonObject, JsonObject]:
        assert self._pieces
        text = ""
        for literal, name in self._pieces:
            if name is not None and row.get(name) is None:
                raise _lacks(row, name, "--template")
            value = "" if name is None else row[name]
            text += literal + (
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
        path = self.route or shapes.CHAT
        api = known_api(path)
        fields = [name for name in api.content if name in _CARRIERS] if api else ["messages"]
        if not fields or "questions" in (api.content if api else ()):
            raise BadSetting(f"--template makes one text, and {path} takes more than that")
        carried = {"messages": [{"role": "user", "content": text}], "texts": [text]}.get(
            fields[0], text
        )
        used = {name for _, name in self._pieces}
        return path, {fields[0]: carried}, {key: row[key] for key in row if key not in used}


def _parse_template(template: str) -> list[tuple[str, str | None]]:
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise BadSetting(f"--template: {error}; write {{{{ and }}}} for a brace itself") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise BadSetting(
            "--template: put only a field's name in braces; write {{ for a brace itself"
        )
    if all(name is None for _, name, _, _ in parsed):
        raise BadSetting('--template: it names no field; write one in braces, as in "{context}"')
    return [(literal, name) for literal, name, _, _ in parsed]


def _lacks(row: JsonObject, name: str, flag: str) -> Refusal:
    return invalid(
        f"The row has no value for `{name}`, which {flag} names. It has {shapes.field_names(row)}."
    )


def _path_in(row: JsonObject) -> str | None:
    if "url" not in row:
        return None
    try:
        path = urlsplit(str(row["url"])).path
    except ValueError:
        raise invalid("`url` is not a route.", "url") from None
    # Azure's batch files leave the version out.
    unversioned = ("/chat/completions", "/completions", "/embeddings", "/responses")
    return f"/v1{path}" if path in unversioned else path


def _large(
    unread: JsonObject, body: JsonObject, content: tuple[str, ...]
) -> tuple[tuple[str, int], ...]:
    sizes = [(name, size) for name in unread if (size := _chars(unread[name])) >= _LARGE_CHARS // 5]
    read = sum(_chars(body.get(name)) for name in content) if sizes else 0
    return tuple((name, size) for name, size in sizes if size >= _LARGE_CHARS or size > read)


def _chars(value: Any) -> int:
    return sum(len(leaf) for leaf in leaves(value) if isinstance(leaf, str))
