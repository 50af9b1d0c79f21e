"""The lines of a ledger, version 1. docs/ledger.md describes each key."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from admission.core.jsonbody import JsonObject

VERSION = 1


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
    shadow: bool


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
    # Releases before 0.2.0 did not write it.
    confirmed: NotRequired[bool]
    hit_output_limit: bool
    code: NotRequired[str]


Line = RunLine | RequestLine | ResultLine
