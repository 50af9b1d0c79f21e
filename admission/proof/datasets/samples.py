"""lm-eval's --log_samples output, which holds each prompt as it was before any cut."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from admission.core.jsonbody import JsonObject, leaves

_NAME = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+\.jsonl")


class Asked(NamedTuple):
    body: JsonObject
    # For an answer that is scored, the part of the prompt that comes before it.
    context: str | None = None


def files_in(folder: Path) -> dict[str, Path]:
    """The newest for each task."""
    found = sorted(folder.rglob("samples_*.jsonl"), key=lambda path: path.name)
    return {task_of(path): path for path in found}


def task_of(path: Path) -> str:
    return named[1] if (named := _NAME.fullmatch(path.name)) else path.stem


def is_sample(row: JsonObject) -> bool:
    return row.keys() >= {"doc_id", "doc"} and isinstance(row.get("arguments"), dict | list)


def requests_of(sample: JsonObject) -> Iterator[Asked]:
    for request in _in_order(sample["arguments"]):
        prompt, then, *_ = [*_in_order(request), None, None]
        if isinstance(prompt, str):
            yield (
                Asked({"prompt": prompt + then}, prompt)
                if isinstance(then, str)
                else Asked({"prompt": prompt})
            )
        else:
            yield Asked({"messages": _turns(prompt)})


def _in_order(value: Any) -> list[Any]:
    """Older releases write lists, where newer ones number the keys of an object."""
    return (
        list(value.values())
        if isinstance(value, dict)
        else value
        if isinstance(value, list)
        else []
    )


def _turns(prompt: Any) -> Any:
    """A chat is JSON in a list of one string."""
    try:
        return json.loads(*leaves(prompt))
    except (TypeError, ValueError, RecursionError):
        return prompt
