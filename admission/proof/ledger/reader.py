"""Read a ledger line by line, whatever release wrote it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from admission.apis.compression import CORRUPT, OPENERS
from admission.core.errors import BadSetting
from admission.proof.ledger.format import VERSION, Line


class Reader:
    def __init__(self) -> None:
        # Lines that a crash or a full disk cut short. Their requests were never forwarded, or
        # will show as never answered.
        self.torn = 0
        # Where the line last given stands, for a message about it.
        self.name, self.number = "", 0

    def lines(self, name: str) -> Iterator[Line]:
        self.name, path = name, Path(name)
        opener = OPENERS.get(path.suffix.lower(), lambda stored: stored)
        try:
            with path.open("rb") as stored:
                yield from self._parse(opener(stored))
        except CORRUPT as error:
            raise BadSetting(
                f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
            ) from None

    def damaged(self, number: int | None = None) -> BadSetting:
        return BadSetting(f"{self.name}, line {number or self.number}, is not a line of a ledger")

    def _parse(self, file: Any) -> Iterator[Line]:
        """A torn line is the file's last, or is followed by the line that opens a run."""
        torn_at = None
        for self.number, raw in enumerate(file, 1):
            if not (raw := raw.strip()):
                continue
            try:
                line = json.loads(raw)
            except (ValueError, RecursionError):
                if not raw.startswith((b"{", b"\0")):
                    raise self.damaged() from None
                self.torn, torn_at = self.torn + 1, self.number
                continue
            if not isinstance(line, dict) or not isinstance(line.get("version"), int):
                raise self.damaged()
            if not 1 <= line["version"] <= VERSION:
                found = f"{self.name} is a ledger of version {line['version']}"
                raise BadSetting(
                    f"{found}, and this release reads up to {VERSION}; upgrade admission-proxy"
                )
            if torn_at and line.get("type") != "run":
                raise self.damaged(torn_at)
            torn_at = None
            yield line  # type: ignore[misc]
