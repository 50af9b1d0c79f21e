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


class Made(NamedTuple):
    text: str
    # The fields of the row that it was made from.
    used: set[str]


class Braces:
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
        if all(name is None for _, name in self._pieces):
            raise BadSetting(
                '--template: it names no field; write one in braces, as in "{context}"'
            )

    def make(self, row: JsonObject) -> Made:
        values = {name: value_at(row, name, "--template") for _, name in self._pieces if name}
        _check_not_empty(list(values.values()))
        text = "".join(said + (_text(values[name]) if name else "") for said, name in self._pieces)
        return Made(text, {name if name in row else _STEP.findall(name)[0] for name in values})


class Jinja:
    def __init__(self, source: str) -> None:
        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        jinja.filters["regex_replace"] = lambda text, old, new, count=0: re.sub(
            old, new, text, count=count
        )
        source = re.sub(r"\\([nt\\])", lambda found: _ESCAPES[found[1]], source)
        # A task may give only the name of a field.
        source = f"{{{{ {source} }}}}" if source.isidentifier() else source
        try:
            self._template = jinja.from_string(source)
        except TemplateError as error:
            raise BadSetting(f"--jinja: {error}") from None
        self._names = meta.find_undeclared_variables(jinja.parse(source))
        if not self._names:
            raise BadSetting('--jinja: it names no field; write one as in "{{ context }}"')

    def make(self, row: JsonObject) -> Made:
        try:
            text = self._template.render(row)
        except Exception as error:
            raise invalid(f"--jinja fails on the row: {error}. {_what_it_has(row)}") from None
        _check_not_empty([row.get(name) for name in self._names])
        return Made(text, self._names)


def value_at(row: JsonObject, name: str, flag: str) -> Any:
    """`name` may lead into a field, as `turns[0]` and `answers.text` do."""
    value: Any = row
    for step in [name] if name in row else _STEP.findall(name) or [name]:
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    if value is None:
        raise lacks(row, name, flag)
    return value


def lacks(row: JsonObject, name: str, flag: str) -> Refusal:
    numbered = " If the file has no header, give --no-header." * (name.isdigit() and "0" not in row)
    return invalid(
        f"The row has no value for `{name}`, which {flag} names. {_what_it_has(row)}{numbered}"
    )


def _what_it_has(row: JsonObject) -> str:
    return f"It has {field_names(row)}.{nested_rows_hint(row)}"


def _check_not_empty(values: list[Any]) -> None:
    if not any(str(leaf).strip() for leaf in leaves(values) if leaf is not None):
        raise invalid("Nothing was read from the row: each field that the template names is empty.")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
