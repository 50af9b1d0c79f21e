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
    """`flags` holds the values given on the command line, by field name."""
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
    overridden = (one for one in in_file if one in flags or variable_of(one) in variables)
    try:
        given = Settings(**values)
        if given.agent:
            implied = {variable_of(field): value for field, value in _FOR_AN_AGENT.items()}
            values, sources = implied | values, dict.fromkeys(implied, "--agent") | sources
        if given.shim:
            values.setdefault(variable_of("cap"), _CAP_WITH_A_SHIM)
        return Settings(**values).with_sources(sources, tuple(overridden))
    except ValidationError as error:
        # pydantic's own text would quote the value, which may be a key.
        first = error.errors()[0]
        where = f"{sources[str(first['loc'][0])]}: " if first["loc"] else ""
        if first["loc"][:1] == (variable_of("clients"),) and first["loc"][1:]:
            where += f"{'.'.join(map(str, first['loc'][1:]))}: "
        raise BadSetting(where + first["msg"].removeprefix("Value error, ")) from None


def unknown_variables() -> list[str]:
    """Likely typos. They do not stop the start, since Kubernetes adds variables of its own."""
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
