"""Read a ledger line by line, whatever release wrote it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from admission.apis.compression import CORRUPT, OPENERS
from admission.core.errors import BadSetting
from admission.proof.ledger.format import VERSION, Line

_LINE = TypeAdapter[Line](Annotated[Line, Field(discriminator="type")])


class Reader:
    """Gives the lines of ledger files, each checked against the format."""

    def __init__(self) -> None:
        # Lines that a crash or a full disk cut short. Their requests were never forwarded, or
        # will show as never answered.
        self.torn_lines = 0

    def lines(self, name: str) -> Iterator[Line]:
        """Give a file's lines. It raises if the file is damaged, or is no ledger."""
        path = Path(name)
        opener = OPENERS.get(path.suffix.lower())
        try:
            with path.open("rb") as stored:
                yield from self._parse(name, opener(stored) if opener else stored)
        except CORRUPT as error:
            reason = getattr(error, "strerror", None) or error
            raise BadSetting(f"cannot read {name}: {reason}") from None

    def _parse(self, name: str, file: Iterable[bytes]) -> Iterator[Line]:
        torn_at = None
        for number, raw in enumerate(file, 1):
            try:
                line: Line | None = _LINE.validate_json(raw)
            except ValidationError:
                if raw.isspace():
                    continue
                line = _second_look(name, number, raw)
            if line is None:
                self.torn_lines += 1
                torn_at = number
                continue
            # A torn line is the file's last, or is followed by the line that opens a run.
            if torn_at and line["type"] != "run":
                raise _damaged(name, torn_at)
            torn_at = None
            yield line


def _second_look(name: str, number: int, raw: bytes) -> Line | None:
    """Read a line that the quick parser rejects, or say why not. It gives None for a torn one."""
    try:
        parsed = json.loads(raw)  # this one takes a byte-order mark, and a lone surrogate in an id
    except (ValueError, RecursionError):
        if raw.lstrip().startswith((b"{", b"\0")):
            return None
        raise _damaged(name, number) from None
    match parsed:
        case {"version": int(version)} if version > VERSION:
            raise BadSetting(
                f"{name} is a ledger of version {version}, and this release reads up to "
                f"{VERSION}; upgrade admission-proxy"
            )
    try:
        return _LINE.validate_python(parsed)
    except ValidationError:
        raise _damaged(name, number) from None


def _damaged(name: str, number: int) -> BadSetting:
    return BadSetting(f"{name}, line {number}, is not a line of a ledger")
