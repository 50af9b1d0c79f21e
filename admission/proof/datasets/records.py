"""Make a request of each row of a data set. `check` and `report --against` share this reading."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from admission.backends.kinds import known_api
from admission.core.errors import BadSetting, Refusal, invalid
from admission.core.jsonbody import JsonObject, leaves
from admission.proof.datasets import shapes
from admission.proof.datasets.datafile import Layout
from admission.proof.datasets.questions import Questions
from admission.proof.datasets.recordtexts import Searchable, searchable
from admission.proof.datasets.templates import Braces, Filled, Jinja, lacks, value_at

# The key of the request in each provider's batch file, and the route that the key implies.
_WRAPPERS = {"body": None, "params": "/v1/messages", "request": None, "modelInput": None}
# The fields in which an API takes one text.
_CARRIERS = ("messages", "prompt", "input", "texts")
_MAY_BE_EMPTY = ("prompt", "input", "state", "query")
_ID_FIELDS = ("custom_id", "recordId", "key", "id", "_id")
# An ignored field is named if it is large, or if it is notable and longer than all that is read.
_LARGE_CHARS = 1000
_NOTABLE_CHARS = 200


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a data set, as a request."""

    number: int
    id: Any = None
    # These are None where the row makes no request, and `fault` then says why.
    path: str | None = None
    body: JsonObject | None = None
    fault: Refusal | None = None
    # The fields of the body that the model reads.
    text_fields: tuple[str, ...] = ()
    # The fields of the row that they were made from.
    counted_fields: tuple[str, ...] = ()
    # The large fields of the row that it does not read, with their characters.
    ignored: tuple[tuple[str, int], ...] = ()

    @property
    def how_to_read_a_field(self) -> str:
        """Advice for an ignored field. A template makes one text, which not every route takes."""
        if any(name in _CARRIERS for name in self.text_fields):
            return "name it in --template"
        if "state" in self.text_fields:
            return "give --questions FILE, which makes the whole row the state"
        names = ", ".join(f"`{name}`" for name in self.text_fields)
        return f"move it into one of the fields that {self.path} takes: {names}"


class _Request(NamedTuple):
    path: str
    body: JsonObject
    # The fields of the row that did not go into the body.
    left_out: JsonObject


class Reading:
    """How rows are to be read, by the flags of a command."""

    def __init__(
        self,
        route: str | None = None,
        template: str | None = None,
        jinja: str | None = None,
        fields: Sequence[str] = (),
        id_field: str | None = None,
        layout: Layout | None = None,
        questions: Questions | None = None,
        is_for_a_shim: bool = False,
    ) -> None:
        ways = [template is not None, jinja is not None, bool(fields)]
        if ways.count(True) > 1:
            raise BadSetting("give only one of --template, --jinja and --field")
        if questions and fields:
            raise BadSetting("give only one of --questions and --field")
        self.route = route
        self._questions = questions
        self._is_for_a_shim = is_for_a_shim
        self.fields = fields
        self._id_field = id_field
        self._template: Braces | Jinja | None = None
        if template is not None:
            self._template = Braces(template)
        if jinja is not None:
            self._template = Jinja(jinja)
        names = self._template.names if isinstance(self._template, Braces) else fields
        uses_positions = any(name.isdigit() for name in names)
        self.layout = (layout or Layout())._replace(uses_positions=uses_positions)
        # The flags say what a row's text is, so its shape does not matter.
        self.makes_text = any(ways) or questions is not None

    def id_of(self, row: JsonObject) -> Any:
        """Give a row's own id, or None."""
        names = (self._id_field,) if self._id_field else _ID_FIELDS
        return next((row[name] for name in names if row.get(name) is not None), None)

    def searchable(self, row: JsonObject | Refusal) -> Searchable:
        """Give the texts of a row that are to be looked for in prompts, or raise."""
        if isinstance(row, Refusal):
            raise row
        self._check_id(row)
        return searchable(row, {name: value_at(row, name, "--field") for name in self.fields})

    def _check_id(self, row: JsonObject) -> None:
        if self._id_field and self._id_field not in row:
            raise lacks(row, self._id_field, "--id-field")

    def record(self, number: int, row: JsonObject | Refusal) -> Record:
        """Read one row. What is wrong with it is in the result, and is not raised."""
        if isinstance(row, Refusal):
            return Record(number, fault=row)
        row_id = self.id_of(row)
        try:
            self._check_id(row)
            path, body, left_out = self._request_of(row)
        except Refusal as fault:
            return Record(number, row_id, fault=fault.detached())

        api = known_api(path)
        text_fields = api.text_fields if api else tuple(body)
        texts = [body[name] for name in text_fields if name in body]
        if texts and _is_empty(texts):
            return Record(number, row_id, path, fault=invalid("Nothing was read from the row."))
        unread = left_out | {name: value for name, value in body.items() if name not in text_fields}
        ignored = _large_fields(unread, texts)
        counted = tuple(name for name in row if name not in unread)
        return Record(number, row_id, path, body, None, text_fields, counted, ignored)

    def _request_of(self, row: JsonObject) -> _Request:
        if self._questions:
            return self._decision(self._questions, row)
        filled = self._template.fill(row) if self._template else _obvious_text(row)
        if filled:
            return self._request_with(filled, row)
        wrapper = next((name for name in _WRAPPERS if isinstance(row.get(name), dict)), None)
        is_a_request_itself = row.keys() & {"messages", "prompt", "input", "state"}
        if wrapper is None or is_a_request_itself:
            return self._bare_request(row)
        body = shapes.restated(row[wrapper])
        path = _path_in(row) or self.route or _WRAPPERS[wrapper] or shapes.path_of(body)
        return _Request(path, body, {name: row[name] for name in row if name != wrapper})

    def _bare_request(self, row: JsonObject) -> _Request:
        # An empty cell of a table is no value.
        kept = {name: value for name, value in row.items() if value != "" or name in _MAY_BE_EMPTY}
        body = shapes.restated(kept)
        try:
            return _Request(self.route or shapes.path_of(body), body, {})
        except Refusal:
            self._check_route_is_meant()
            raise

    def _request_with(self, filled: Filled, row: JsonObject) -> _Request:
        """Make the request that carries one text."""
        self._check_route_is_meant()
        path = self.route or shapes.CHAT
        api = known_api(path)
        text_fields = api.text_fields if api else ("messages",)
        carriers = [name for name in text_fields if name in _CARRIERS]
        if "questions" in text_fields and "messages" not in text_fields:
            raise BadSetting(f"{path} needs questions too; give them with --questions FILE")
        if not carriers:
            raise BadSetting(f"--template makes one text, and {path} takes more than that")
        value: Any = filled.text
        if carriers[0] == "messages":
            value = [{"role": "user", "content": filled.text}]
        elif carriers[0] == "texts":
            value = [filled.text]
        left_out = {name: row[name] for name in row if name not in filled.fields_used}
        return _Request(path, {carriers[0]: value}, left_out)

    def _decision(self, questions: Questions, row: JsonObject) -> _Request:
        """Make the decision whose state is the filled template, or else the whole row."""
        state: Any = row
        left_out = {}
        if self._template:
            filled = self._template.fill(row)
            is_an_object = isinstance(filled.sole_value, dict | list)
            state = filled.sole_value if is_an_object else filled.text
            left_out = {name: row[name] for name in row if name not in filled.fields_used}
        if isinstance(questions, dict):
            body = {"state": state, "questions": questions}
        else:
            text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
            body = {"input": text, "questions": questions}
        return _Request(self.route or shapes.path_of(body), body, left_out)

    def _check_route_is_meant(self) -> None:
        """Counted as a chat, a record can pass that is far too long for the shim."""
        if self._is_for_a_shim and not self.route:
            raise BadSetting(
                "the rows are not decisions; give --questions FILE to count them as the shim's "
                f"states, or a route of vLLM's, as in --route {shapes.CHAT}"
            )


def is_surely_a_request(row: JsonObject) -> bool:
    """Whether a row is a request's body, and no record that merely has a column `prompt`."""
    is_wrapped = any(isinstance(row.get(name), dict) for name in _WRAPPERS)
    is_a_decision = "questions" in row and bool(row.keys() & {"state", "input"})
    return is_wrapped or is_a_decision or "messages" in row


def _obvious_text(row: JsonObject) -> Filled | None:
    """Give the text of an Alpaca row, or of a file in a folder."""
    if row.keys() == {"id", "text"}:
        return Braces("{text}").fill(row)
    if not shapes.is_alpaca(row) or row.keys() & {"system", "history"}:
        return None
    names = [name for name in ("instruction", "input") if row.get(name)] or ["instruction"]
    template = "\n\n".join("{" + name + "}" for name in names)
    return Braces(template).fill(row)


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(key == "role" or _is_empty(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_empty, value))
    return value in (None, "")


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


def _large_fields(unread: JsonObject, texts: list[Any]) -> tuple[tuple[str, int], ...]:
    """Give those of the unread fields that are worth a warning, with their characters."""
    large = []
    for name, value in unread.items():
        chars = _chars(value)
        if chars >= _LARGE_CHARS or (chars >= _NOTABLE_CHARS and chars > _chars(texts)):
            large.append((name, chars))
    return tuple(large)


def _chars(value: Any) -> int:
    return sum(len(leaf) for leaf in leaves(value) if isinstance(leaf, str))
