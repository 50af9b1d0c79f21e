"""The lines of a ledger, version 2. docs/ledger.md describes each key."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from admission.core.jsonbody import JsonObject

VERSION = 2
# A record's digest, how much of it a prompt holds, and 0 if the prompt before has claimed it.
RecordMatch = tuple[str, float, int] | None


class RunLine(TypedDict):
    """Written when the file is opened, and whenever the server or the settings have changed."""

    version: int
    type: Literal["run"]
    run: str
    time: str
    proxy: str
    server: str | None
    models: JsonObject
    limits: JsonObject
    caps: NotRequired[JsonObject]
    shadow: bool
    first: NotRequired[bool]


class RequestLine(TypedDict):
    """Written before a request is forwarded, or as it is turned away."""

    version: int
    type: Literal["request"]
    run: str
    n: int
    time: str
    id: str
    client: str | None
    route: str
    verdict: str
    prompts: Sequence[str]
    tokens: Sequence[int]
    total: int | None
    exact: bool | None
    unread: NotRequired[Sequence[str]]
    records: NotRequired[Sequence[RecordMatch]]
    code: NotRequired[str]
    limit: NotRequired[int | None]
    over: NotRequired[int | None]


class ResultLine(TypedDict):
    """Written when a forwarded request has ended. It has the `run` and `n` of its request."""

    version: int
    type: Literal["result"]
    run: str
    n: int
    verdict: str
    status: int | None
    answered: bool
    billed: int | None
    mismatch: bool
    confirmed: NotRequired[bool]
    hit_output_limit: bool
    hit_written_limit: NotRequired[bool]
    code: NotRequired[str]


class EndLine(TypedDict):
    """Written when the proxy stops."""

    version: int
    type: Literal["end"]
    run: str
    time: str
    requests: int
    results: int
    # How many `command` lines are still to come.
    commands: NotRequired[int]


class CommandLine(TypedDict):
    """Written by `run`, once it has compared the ledger with the data."""

    version: int
    type: Literal["command"]
    run: str
    program: str
    status: int
    comparison: JsonObject | None


Line = RunLine | RequestLine | ResultLine | EndLine | CommandLine
