"""Append to a ledger. Each line is handed to the kernel whole, so a killed proxy loses none."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from admission.ledger.format import Line

# Several times quicker than the json module, and this is on every request's path.
_to_json = TypeAdapter[Any](Any).serializer.to_json


class Writer:
    def __init__(self, path: Path) -> None:
        """Raises OSError if the file cannot be opened."""
        self._path = path
        self._descriptor: int | None = None
        self._torn = False
        self._open()

    def append(self, lines: Sequence[Line]) -> None:
        """Raises OSError, and then opens the file anew for the next line."""
        try:
            descriptor = self._open() if self._descriptor is None else self._descriptor
            data = b"\n" * self._torn + b"\n".join(map(_to_json, lines)) + b"\n"
            while data:
                data = data[os.write(descriptor, data) :]
            self._torn = False
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        """The next line opens whatever file has the name by then."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> int:
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        size = os.fstat(self._descriptor).st_size
        self._torn = size > 0 and os.pread(self._descriptor, 1, size - 1) != b"\n"
        return self._descriptor
