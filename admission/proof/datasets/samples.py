"""lm-eval's --log_samples output, which holds each prompt as it was before any cut."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from admission.core.jsonbody import JsonObject, leaves, object_or_empty

_NAME = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl")


class LoggedRequest(NamedTuple):
    body: JsonObject
    # For an answer that is scored, the part of the prompt that comes before it.
    context: str | None = None


class Results(NamedTuple):
    """What lm-eval's results say of one file of samples."""

    model: str | None = None
    # How many records the task has, which is more than the samples under --limit.
    full_size: int | None = None


def files_in(folder: Path) -> list[Path]:
    """Find every file of samples in a folder and below it."""
    return sorted(folder.rglob("samples_*.jsonl"))


def results_for(samples: Path) -> Results:
    """Read the results that lm-eval wrote beside a file of samples, at the same time."""
    named = _NAME.fullmatch(samples.name)
    if named is None:
        return Results()
    task, time = named.groups()
    try:
        results = object_or_empty(samples.with_name(f"results_{time}.json").read_bytes())
    except OSError:
        return Results()
    model = results.get("model_name")
    full_size = None
    match results.get("n-samples"):
        case dict(tasks) if isinstance(tasks.get(task), dict):
            full_size = tasks[task].get("original")
    return Results(
        model if model and isinstance(model, str) else None,
        full_size if isinstance(full_size, int) else None,
    )


def task_of(path: Path) -> str:
    """Give the task in a file's name. For any other file it is the name itself."""
    named = _NAME.fullmatch(path.name)
    return named[1] if named else path.stem


def is_sample(row: JsonObject) -> bool:
    return row.keys() >= {"doc_id", "doc"} and isinstance(row.get("arguments"), dict | list)


def requests_of(sample: JsonObject) -> Iterator[LoggedRequest]:
    """Give the requests that were made for one sample."""
    for arguments in _in_order(sample["arguments"]):
        match _in_order(arguments):
            case [str(context), str(answer), *_]:
                yield LoggedRequest({"prompt": context + answer}, context)
            case [str(prompt), *_]:
                yield LoggedRequest({"prompt": prompt})
            case [chat, *_]:
                yield LoggedRequest({"messages": _turns(chat)})
            case _:
                yield LoggedRequest({"messages": None})


def _in_order(value: Any) -> list[Any]:
    """Give a list. Older releases write one, where newer ones number the keys of an object."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _turns(chat: Any) -> Any:
    """Parse a chat, which is logged as JSON in a list of one string."""
    try:
        (text,) = leaves(chat)
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return chat
