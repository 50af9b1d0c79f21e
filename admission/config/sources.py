"""Gather the settings from flags, ADMIT_* variables and a TOML file, in that precedence."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from admission.config.settings import Settings, flag_of, variable_of
from admission.core.errors import BadSetting

_FIELD_OF_KEY = {flag_of(field)[2:]: field for field in Settings.model_fields}
_FOR_AN_AGENT = {
    "cap": "auto",
    "refusal_status": 400,
    "excess_max_tokens": "clamp",
    "tokenizer": "auto",
    "developer_as_system": True,
}
# The shim's usual limit on a state, which its clients know as the seat limit.
_CAP_WITH_A_SHIM = 32000


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """Gather and check the settings. `flags` holds the values on the command line, by field."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    in_file = _read_config(config) if config else {}
    for field, value in in_file.items():
        values[variable_of(field)] = value
        sources[variable_of(field)] = f"{flag_of(field)[2:]} in {config}"
    try:
        variables = EnvSettingsSource(Settings)()
    except SettingsError:
        raise BadSetting("ADMIT_CLIENTS: expected a JSON object of clients by name") from None
    for variable, value in variables.items():
        values[variable] = value
        sources[variable] = variable if os.environ.get(variable) else "ADMIT_UP"
    for field, value in flags.items():
        values[variable_of(field)] = value
        sources[variable_of(field)] = flag_of(field)
    overridden = [field for field in in_file if field in flags or variable_of(field) in variables]

    # Some settings change the defaults of others, so they are read twice.
    explicit = _validated(values, sources)
    if explicit.agent:
        for field, value in _FOR_AN_AGENT.items():
            values.setdefault(variable_of(field), value)
            sources.setdefault(variable_of(field), "--agent")
    if explicit.shim:
        values.setdefault(variable_of("cap"), _CAP_WITH_A_SHIM)
    return _validated(values, sources).with_sources(sources, tuple(in_file), tuple(overridden))


def _validated(values: dict[str, Any], sources: dict[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        # pydantic's own text would quote the value, which may be a key.
        fault = error.errors()[0]
    words = []
    if fault["loc"]:
        variable, *inner_keys = map(str, fault["loc"])
        words.append(sources[variable])
        if variable == variable_of("clients") and inner_keys:
            words.append(".".join(inner_keys))
    words.append(fault["msg"].removeprefix("Value error, "))
    raise BadSetting(": ".join(words))


def unknown_variables() -> list[str]:
    """List likely typos. They do not stop the start, since Kubernetes adds variables of its own."""
    known = {*map(variable_of, Settings.model_fields), "ADMIT_UP", "ADMIT_CONFIG"}
    return sorted(name for name in os.environ if name.startswith("ADMIT_") and name not in known)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise BadSetting(f"--config: {path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BadSetting(f"--config: cannot read {path}: {error}") from None
    values = {}
    for key, value in table.items():
        field = _FIELD_OF_KEY.get(key.replace("_", "-"))
        if field is None:
            close = difflib.get_close_matches(key.lower(), _FIELD_OF_KEY, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise BadSetting(f"--config: {path} has an unknown key {key!r}{hint}")
        if field in values:
            raise BadSetting(f"--config: {path} sets {key!r} twice, in two spellings")
        if isinstance(value, str) and "\0" in value:
            raise BadSetting(f"--config: {path} has a NUL character in {key!r}")
        values[field] = value
    return values
