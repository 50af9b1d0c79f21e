"""The lines of a ledger. docs/ledger.md describes each key.

The reader checks every line against these types. So a key that an earlier version lacks is marked
NotRequired, though this release always writes it.
"""

from typing import Annotated, Literal, NotRequired

from pydantic import Field

# Before Python 3.12, pydantic takes no other TypedDict.
from typing_extensions import TypedDict

from admission.core.jsonbody import JsonObject

Version = Literal[1, 2, 3]
VERSION: Version = 3
Number = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
# The record in a prompt. The fields are those of `Sighting`, and version 2 has the first three.
RecordMatch = tuple[str, Share, Number, list[Number], bool] | tuple[str, Share, Number] | None
# Whose output limit an answer stopped at.
LimitOwner = Literal["client", "proxy", "server"]


class RunLine(TypedDict):
    """Written when the file is opened, and whenever the server or the settings have changed."""

    version: Version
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
    # The types of line that must follow if this run is to count as finished.
    due: NotRequired[list[str]]


class RequestLine(TypedDict):
    """Written before a request is forwarded, or as it is turned away."""

    version: Version
    type: Literal["request"]
    run: str
    n: Number
    time: str
    id: str
    client: str | None
    route: str
    model: NotRequired[str | None]
    verdict: str
    prompts: list[str]
    tokens: list[Number]
    total: Number | None
    exact: bool | None
    unread: NotRequired[list[str]]
    records: NotRequired[list[RecordMatch]]
    status: NotRequired[int | None]
    code: NotRequired[str]
    limit: NotRequired[int | None]
    over: NotRequired[int | None]


class ResultLine(TypedDict):
    """Written when a forwarded request has ended. It has the `run` and `n` of its request."""

    version: Version
    type: Literal["result"]
    run: str
    n: Number
    verdict: str
    status: int | None
    answered: bool
    billed: int | None
    mismatch: bool
    confirmed: NotRequired[bool]
    # How many answers the reply has, and the positions of those that stopped at an output limit.
    answers: NotRequired[Number]
    stopped: NotRequired[list[Number]]
    stopped_by: NotRequired[LimitOwner]
    # Versions 1 and 2 have these two in place of the three above.
    hit_output_limit: NotRequired[bool]
    hit_written_limit: NotRequired[bool]
    code: NotRequired[str]


class EndLine(TypedDict):
    """Written when the proxy stops."""

    version: Version
    type: Literal["end"]
    run: str
    time: str
    requests: Number
    results: Number
    # Version 2 says here, and not in `due`, how many `command` lines are to come.
    commands: NotRequired[Number]


class CommandLine(TypedDict):
    """Written by `run`, once its command has ended."""

    version: Version
    type: Literal["command"]
    run: str
    program: str
    flags: NotRequired[str]
    status: Number
    # The models that --model named, and those that the harness says it has tested.
    under_test: NotRequired[list[str]]
    expected: NotRequired[list[str]]
    # The records that the run was to send, as verdict/expected.py has them. None if none was given.
    data: NotRequired[list[JsonObject] | None]
    # Version 2 has only the result of comparing them.
    comparison: NotRequired[JsonObject | None]


Line = RunLine | RequestLine | ResultLine | EndLine | CommandLine
