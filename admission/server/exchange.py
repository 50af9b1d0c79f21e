"""One request's record, and the headers and errors that the client sees from it."""

import json
import random
import re
import time
from dataclasses import dataclass, field

from aiohttp import web

from admission.apis.replies import Answered
from admission.core.audit import Audit, audit
from admission.core.count import NO_COUNT, Count
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputLimit
from admission.core.server import Api
from admission.core.unread import Place
from admission.core.verdict import Refuse, Verdict
from admission.proof.ledger.format import RecordMatch
from admission.server.auth import Sender

SERVER_NAME = "admission-proxy"
_PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


@dataclass(slots=True)
class Exchange:
    request: web.BaseRequest
    api: Api
    id: str
    started: float = field(default_factory=time.perf_counter)
    sender: Sender = field(default_factory=Sender)
    # What the gate found, once it has judged. Under --shadow it is not acted on.
    verdict: Verdict | None = None
    # The error that the client was sent, or that cut its reply.
    refusal: Refusal | None = None
    status: int | None = None
    # The output limit that was written into the body that went on.
    written: OutputLimit | None = None
    # The other changes to that body.
    rewrote: tuple[str, ...] = ()
    answer: Answered | None = None
    usage: int | None = None
    count_seconds: float | None = None
    sent_at: float | None = None
    client_left: bool = False
    # Whether it belongs in the ledger, its prompts' fingerprints, and its number if it went on.
    for_ledger: bool = False
    fingerprints: list[str] = field(default_factory=list)
    records: list[RecordMatch] | None = None
    entry: int | None = None

    @classmethod
    def begin(cls, request: web.BaseRequest, api: Api) -> "Exchange":
        given = request.headers.get("X-Request-Id")
        plain = given and _PLAIN_ID.fullmatch(given)
        return cls(request, api, given if given and plain else f"{random.getrandbits(64):016x}")

    @property
    def count(self) -> Count:
        return self.verdict.count if self.verdict else NO_COUNT

    @property
    def unread(self) -> tuple[Place, ...]:
        return self.verdict.unread if self.verdict else ()

    @property
    def reached_written_limit(self) -> bool:
        """Whether the answer is as long as the limit that the proxy wrote, whatever it says."""
        if not (self.answer and self.written):
            return False
        return self.answer.output_tokens == self.written.tokens

    @property
    def hit_written_limit(self) -> bool:
        """Whether the answer stopped at a limit that the proxy chose, and not the client."""
        if not (self.answer and self.written and self.written.action != "copied"):
            return False
        return self.answer.hit_output_limit or self.reached_written_limit

    @property
    def hit_output_limit(self) -> bool:
        return self.hit_written_limit or bool(self.answer and self.answer.hit_output_limit)

    @property
    def audit(self) -> Audit:
        return audit(self.count, self.usage)

    @property
    def objection(self) -> Refusal | None:
        """Why the gate refused the request, or under --shadow would have."""
        return self.verdict.refusal if isinstance(self.verdict, Refuse) else None

    def outcome(self) -> tuple[str, Refusal | None]:
        """The verdict's name in the log, the metrics and the ledger, and the error behind it."""
        if self.refusal:
            return "refused" if self.refusal.blames_client else "failed", self.refusal
        if self.sent_at is None:
            if self.client_left:
                return "abandoned", None
            return ("checked", self.objection) if self.verdict else ("answered", None)
        return self.passage, self.objection

    @property
    def passage(self) -> str:
        return "shadowed" if self.objection else "admitted" if self.count else "forwarded"

    def headers(self) -> dict[str, str]:
        headers = {"X-Request-Id": self.id}
        for name in self.api.id_headers:
            headers[name] = self.id
        if count := self.count:
            headers["X-Admission-Prompt-Tokens"] = str(count.longest)
            headers["X-Admission-Total-Tokens"] = str(count.total)
            if not count.exact:
                headers["X-Admission-Exact"] = "false"
        if self.sent_at is not None and (objection := self.objection):
            headers["X-Admission-Shadow-Code"] = objection.code.value
        if self.unread:
            headers["X-Admission-Unread"] = ",".join(self.unread)
        if self.sent_at is not None and self.rewrote:
            headers["X-Admission-Rewrote"] = ",".join(self.rewrote)
        if self.written:
            headers["X-Admission-Max-Tokens"] = str(self.written.tokens)
        return headers

    def reply(self, body: JsonObject | bytes, status: int = 200) -> web.Response:
        return json_response(body, status, self.headers())

    def end_stream_with(self, refusal: Refusal) -> bytes:
        """Give the API's error event, for a stream whose status has been sent already."""
        assert self.api.error_event
        self.refusal = refusal
        return self.api.error_event(self.api.envelope(refusal, 502, self.count))

    def refuse(self, refusal: Refusal, refusal_status: int) -> web.Response:
        self.refusal = refusal.detached()
        status = refusal.status(too_long=refusal_status, invalid=self.api.invalid_status)
        response = self.reply(self.api.envelope(refusal, status, self.count), status)
        response.headers["X-Admission-Code"] = refusal.code.value
        if status == 503:
            response.headers["Retry-After"] = "1"
        elif status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if not self.request.content.is_eof():
            response.force_close()
        return response


def json_response(
    body: JsonObject | bytes, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    named = {"Server": SERVER_NAME, "Content-Type": "application/json", **(headers or {})}
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return web.Response(body=raw, status=status, headers=named)
