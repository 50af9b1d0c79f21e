"""The file of --questions, and the forms in which a client may send a row as a decision's state."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from admission.core.errors import BadSetting
from admission.core.jsonbody import JsonObject

# An object keyed by id, or for OpenAI's route a list.
Questions = JsonObject | list[Any]
# The options with which the usual libraries write JSON.
_JSON_LAYOUTS: tuple[JsonObject, ...] = ({}, {"separators": (",", ":")}, {"indent": 2})


def load_questions(name: str) -> Questions:
    """Read the questions in a file. They may stand alone, or under the key `questions`."""
    try:
        content = json.loads(Path(name).read_bytes())
    except OSError as error:
        raise BadSetting(f"--questions: cannot read {name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadSetting(f"--questions: {name} is not JSON: {error}") from None
    candidates = [content.get("questions"), content] if isinstance(content, dict) else [content]
    for candidate in candidates:
        if isinstance(candidate, dict | list) and _are_questions(candidate):
            return candidate
    raise BadSetting(
        f'--questions: {name} must hold the `questions` object, such as {{"late": {{"type": '
        '"noul", "instructions": "Is it late?"}}'
    )


def other_forms_of(state: Any) -> Iterator[Any]:
    """Give an object as each usual JSON string, or such a string as its object."""
    if isinstance(state, dict | list):
        for layout in _JSON_LAYOUTS:
            yield json.dumps(state, ensure_ascii=True, **layout)
            yield json.dumps(state, ensure_ascii=False, **layout)
    elif isinstance(state, str) and state.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(state)
            yield parsed
            yield from other_forms_of(parsed)


def _are_questions(candidate: Questions) -> bool:
    entries = list(candidate.values()) if isinstance(candidate, dict) else candidate
    return bool(entries) and all(isinstance(entry, dict) for entry in entries)
