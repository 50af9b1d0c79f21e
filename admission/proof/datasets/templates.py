"""Make one text of a row: with fields in braces, or with Jinja as lm-eval's tasks write it."""

import json
import re
import string
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from admission.core.errors import BadSetting, Refusal, invalid
from admission.core.jsonbody import JsonObject, leaves
from admission.proof.datasets.shapes import field_names, nested_rows_hint

_STEP = re.compile(r"[^.\[\]'\"]+")
# As in a quoted string of YAML, which a shell leaves alone.
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


class Filled(NamedTuple):
    """A template that has been filled in from a row."""

    text: str
    fields_used: set[str]
    # Where the template is one field and nothing else, that field's value.
    sole_value: Any = None


class Braces:
    """The template of --template, such as "Read: {text}"."""

    def __init__(self, template: str) -> None:
        try:
            parsed = list(string.Formatter().parse(template))
        except ValueError as error:
            raise BadSetting(
                f"--template: {error}; write {{{{ and }}}} for a brace itself"
            ) from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise BadSetting(
                "--template: put only a field's name in braces; write {{ for a brace itself"
            )
        self._pieces = [(literal, name) for literal, name, _, _ in parsed]
        self.names = [name for _, name in self._pieces if name]
        if not self.names:
            raise BadSetting(
                '--template: it names no field; write one in braces, as in "{context}"'
            )

    def fill(self, row: JsonObject) -> Filled:
        values = {name: value_at(row, name, "--template") for name in self.names}
        _check_not_empty(list(values.values()))
        text = ""
        for literal, name in self._pieces:
            text += literal
            if name:
                text += _text(values[name])
        fields_used = {_steps(name, row)[0] for name in values}
        match self._pieces:
            case [("", str(name))]:
                return Filled(text, fields_used, values[name])
        return Filled(text, fields_used)


class Jinja:
    """The template of --jinja, such as "Read: {{ text }}"."""

    def __init__(self, source: str) -> None:
        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        jinja.filters["regex_replace"] = _regex_replace
        source = re.sub(r"\\([nt\\])", lambda escape: _ESCAPES[escape[1]], source)
        if source.isidentifier():  # a task may give only the name of a field
            source = "{{ " + source + " }}"
        try:
            self._template = jinja.from_string(source)
        except TemplateError as error:
            raise BadSetting(f"--jinja: {error}") from None
        self._names = meta.find_undeclared_variables(jinja.parse(source))
        if not self._names:
            raise BadSetting('--jinja: it names no field; write one as in "{{ context }}"')

    def fill(self, row: JsonObject) -> Filled:
        try:
            text = self._template.render(row)
        except Exception as error:
            raise invalid(f"--jinja fails on the row: {error}. {_what_it_has(row)}") from None
        _check_not_empty([row.get(name) for name in self._names])
        return Filled(text, self._names)


def value_at(row: JsonObject, name: str, flag: str) -> Any:
    """Give the value that a flag names, or raise. `turns[0]` and `answers.text` lead inside."""
    value: Any = row
    for step in _steps(name, row):
        value = _inside(value, step)
    if value is None:
        raise lacks(row, name, flag)
    return value


def lacks(row: JsonObject, name: str, flag: str) -> Refusal:
    """Make the error for a row that has no value for a name."""
    message = f"The row has no value for `{name}`, which {flag} names. {_what_it_has(row)}"
    if name.isdigit() and "0" not in row:
        message += " If the file has no header, give --no-header."
    return invalid(message)


def _steps(name: str, row: JsonObject) -> list[str]:
    if name in row:
        return [name]  # a column's own name may have a dot in it
    return _STEP.findall(name) or [name]


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return value.get(step)
    if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step):
        index = int(step)
        if -len(value) <= index < len(value):
            return value[index]
    return None


def _regex_replace(text: str, pattern: str, replacement: str, count: int = 0) -> str:
    """lm-eval adds this filter to Jinja."""
    return re.sub(pattern, replacement, text, count=count)


def _what_it_has(row: JsonObject) -> str:
    return f"It has {field_names(row)}.{nested_rows_hint(row)}"


def _check_not_empty(values: list[Any]) -> None:
    if not any(str(leaf).strip() for leaf in leaves(values) if leaf is not None):
        raise invalid("Nothing was read from the row: each field that the template names is empty.")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
