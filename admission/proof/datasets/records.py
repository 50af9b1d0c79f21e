"""Make a request of each row of a data set. `check` and `report --against` share this reading."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from admission.backends.kinds import known_api
from admission.core.errors import BadSetting, Refusal, invalid
from admission.core.jsonbody import JsonObject, leaves
from admission.proof.datasets import shapes
from admission.proof.datasets.datafile import Layout
from admission.proof.datasets.templates import Braces, Jinja, Made, lacks, value_at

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
        self,
        route: str | None = None,
        template: str | None = None,
        jinja: str | None = None,
        fields: Sequence[str] = (),
        id_field: str | None = None,
        layout: Layout | None = None,
    ) -> None:
        if (template is not None) + (jinja is not None) + bool(fields) > 1:
            raise BadSetting("give only one of --template, --jinja and --field")
        self.route, self.fields, self.layout = route, fields, layout or Layout()
        self._id_field = id_field
        self._template = (
            Jinja(jinja) if jinja is not None else None if template is None else Braces(template)
        )
        self.makes_text = bool(self._template or fields)

    def id_of(self, row: JsonObject) -> Any:
        names = (self._id_field,) if self._id_field else _ID_FIELDS
        return next((row[name] for name in names if row.get(name) is not None), None)

    def field_values(self, row: JsonObject | Refusal) -> list[Any]:
        if isinstance(row, Refusal):
            raise row
        return [value_at(row, name, "--field") for name in self.fields]

    def record(self, number: int, row: JsonObject | Refusal) -> Record:
        if isinstance(row, Refusal):
            return Record(number, fault=row)
        found = self.id_of(row)
        try:
            if self._id_field and self._id_field not in row:
                raise lacks(row, self._id_field, "--id-field")
            if self.field_values(row):
                return Record(number, found)
            made = self._template.make(row) if self._template else _ready_made(row)
            path, body, unread = self._carrying(made, row) if made else self._as_given(row)
        except Refusal as fault:
            return Record(number, found, fault=fault.detached())
        api = known_api(path)
        content = api.text_fields if api else tuple(body)
        unread |= {name: value for name, value in body.items() if name not in content}
        given = [body[name] for name in content if name in body]
        if given and _is_empty(given):
            return Record(number, found, path, fault=invalid("Nothing was read from the row."))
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

    def _carrying(self, made: Made, row: JsonObject) -> tuple[str, JsonObject, JsonObject]:
        text, used = made
        path = self.route or shapes.CHAT
        api = known_api(path)
        fields = [name for name in api.text_fields if name in _CARRIERS] if api else ["messages"]
        if not fields or "questions" in (api.text_fields if api else ()):
            raise BadSetting(f"--template makes one text, and {path} takes more than that")
        carried = {"messages": [{"role": "user", "content": text}], "texts": [text]}.get(
            fields[0], text
        )
        return path, {fields[0]: carried}, {key: row[key] for key in row if key not in used}


def _ready_made(row: JsonObject) -> Made | None:
    """The text of an Alpaca row, or of a file in a folder."""
    if row.keys() == {"id", "text"}:
        return Braces("{text}").make(row)
    if not shapes.is_alpaca(row) or row.keys() & {"system", "history"}:
        return None
    names = [name for name in ("instruction", "input") if row.get(name)] or ["instruction"]
    return Braces("\n\n".join(f"{{{name}}}" for name in names)).make(row)


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(key == "role" or _is_empty(item) for key, item in value.items())
    return all(map(_is_empty, value)) if isinstance(value, list) else value in (None, "")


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
