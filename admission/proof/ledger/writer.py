"""Append to a ledger. Each line is handed to the kernel whole, so a killed proxy loses none."""

import io
import os
from pathlib import Path

from admission.core.jsonbody import encode
from admission.proof.ledger.format import Line


class Writer:
    def __init__(self, path: Path) -> None:
        """Raises OSError if the file cannot be opened."""
        self._path, self._torn = path, False
        self._open()

    def append(self, line: Line) -> None:
        """Raises OSError, and then opens the file anew for the next line."""
        try:
            if self._file.closed:
                self._open()
            data, self._torn = b"\n" * self._torn + encode(line) + b"\n", False
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        """The next line opens whatever file has the name by then."""
        self._file.close()

    def _open(self) -> None:
        self._file, self._torn = io.FileIO(self._path, "a+", opener=_open_privately), False
        if self._file.seekable() and self._file.seek(0, io.SEEK_END):
            self._file.seek(-1, io.SEEK_END)
            self._torn = self._file.read(1) != b"\n"


def _open_privately(path: str, flags: int) -> int:
    """A fingerprint confirms a guess at a prompt, so only its owner may read a new ledger."""
    return os.open(path, flags, 0o600)
