"""One request's record, and the headers and errors that the client sees from it."""

import json
import random
import re
import time
from dataclasses import dataclass, field

from aiohttp import web

from admission.apis.replies import Answered
from admission.core.api import Api
from admission.core.audit import Audit, audit
from admission.core.count import NO_COUNT, Count
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputLimit
from admission.core.unread import Place
from admission.core.verdict import Verdict
from admission.proof.ledger.format import LimitOwner, RecordMatch
from admission.server.auth import Sender

SERVER_NAME = "admission-proxy"
_PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


@dataclass(slots=True)
class Exchange:
    """What has happened to one request so far. The log, the metrics and the ledger read it."""

    request: web.BaseRequest
    api: Api
    id: str
    # --shadow was on when it came, so no objection stops it.
    is_shadowed: bool
    started: float = field(default_factory=time.perf_counter)
    sender: Sender = field(default_factory=Sender)

    # What the gate found, once it has judged.
    verdict: Verdict | None = None
    count_seconds: float | None = None
    # The output limit that was written into the body that went on, and the other changes to it.
    written: OutputLimit | None = None
    rewrote: tuple[str, ...] = ()
    sent_at: float | None = None

    status: int | None = None
    answer: Answered | None = None
    usage: int | None = None
    # The error that the client was sent, or that cut its reply.
    refusal: Refusal | None = None
    client_left: bool = False

    # The model as the client named it, and as the server lists it, if it does.
    model: str | None = None
    listed_model: str | None = None

    is_for_ledger: bool = False
    fingerprints: tuple[str, ...] = ()
    # It asks only how likely some tokens are, so nobody reads what is generated.
    only_scores: bool = False
    records: list[RecordMatch] | None = None
    # Its number in the ledger, once it has been entered there to be forwarded.
    ledger_number: int | None = None

    @classmethod
    def begin(cls, request: web.BaseRequest, api: Api, *, is_shadowed: bool) -> "Exchange":
        """Start the record, under the client's own id if that is fit for a log and a header."""
        request_id = request.headers.get("X-Request-Id", "")
        if not _PLAIN_ID.fullmatch(request_id):
            request_id = f"{random.getrandbits(64):016x}"
        return cls(request, api, request_id, is_shadowed)

    @property
    def address(self) -> str | None:
        """The IP address that the request came from, which may be a gateway's."""
        return self.request.remote

    @property
    def count(self) -> Count:
        return self.verdict.count if self.verdict else NO_COUNT

    @property
    def unread(self) -> tuple[Place, ...]:
        return self.verdict.unread if self.verdict else ()

    @property
    def objection(self) -> Refusal | None:
        """Why the request was refused, or under --shadow would have been."""
        return self.verdict.refusal if self.verdict else None

    @property
    def audit(self) -> Audit:
        return audit(self.count, self.usage)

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
        return bool(self.answer.stopped) or self.reached_written_limit

    @property
    def answer_count(self) -> int:
        """The answers in the reply. Where it does not list them, each prompt has one."""
        if self.answer is None or self.only_scores:
            return 0
        return max(self.answer.answers, len(self.fingerprints))

    @property
    def stopped_answers(self) -> list[int]:
        """The positions of the answers that stopped at an output limit."""
        if self.answer is None or self.only_scores:
            return []
        if self.hit_written_limit and not self.answer.stopped:
            return [0]
        return list(self.answer.stopped)

    @property
    def limit_owner(self) -> LimitOwner:
        """Who chose the output limit that was in force."""
        if self.written and self.written.action != "copied":
            return "proxy"
        if self.verdict and self.verdict.has_own_output_limit:
            return "client"
        return "server"

    @property
    def passage(self) -> str:
        """The name for how the request went on to the server."""
        if self.objection:
            return "shadowed"
        return "admitted" if self.count else "forwarded"

    def outcome(self) -> tuple[str, Refusal | None]:
        """Give the verdict's name in the log, the metrics and the ledger, and its error if any."""
        if self.refusal:
            name = "refused" if self.refusal.blames_client else "failed"
            return name, self.refusal
        if self.sent_at is not None:
            return self.passage, self.objection
        if self.client_left:
            return "abandoned", None
        if self.verdict:
            return "checked", self.objection
        return "answered", None

    def object_to(self, refusal: Refusal) -> None:
        """Raise a refusal. Under --shadow it is only noted, and the request goes on."""
        if not self.is_shadowed:
            raise refusal
        self.verdict = Verdict(refusal.detached(), self.count, unread=self.unread)

    def headers(self) -> dict[str, str]:
        """Give the headers that the proxy adds to every reply."""
        headers = {"X-Request-Id": self.id}
        for name in self.api.id_headers:
            headers[name] = self.id
        if count := self.count:
            headers["X-Admission-Prompt-Tokens"] = str(count.longest)
            headers["X-Admission-Total-Tokens"] = str(count.total)
            if not count.exact:
                headers["X-Admission-Exact"] = "false"
        was_sent = self.sent_at is not None
        if was_sent and self.objection:
            headers["X-Admission-Shadow-Code"] = self.objection.code.value
        if self.unread:
            headers["X-Admission-Unread"] = ",".join(self.unread)
        if was_sent and self.rewrote:
            headers["X-Admission-Rewrote"] = ",".join(self.rewrote)
        if self.written:
            headers["X-Admission-Max-Tokens"] = str(self.written.tokens)
        return headers

    def reply(self, body: JsonObject | bytes, status: int = 200) -> web.Response:
        """Make a reply of the proxy's own."""
        return json_response(body, status, self.headers())

    def refuse(self, refusal: Refusal, refusal_status: int) -> web.Response:
        """Make the error for a refusal, in the shape of the API that was called."""
        self.refusal = refusal.detached()
        status = refusal.status(too_long=refusal_status, invalid=self.api.invalid_status)
        response = self.reply(self.api.envelope(refusal, status, self.count), status)
        response.headers["X-Admission-Code"] = refusal.code.value
        if status == 503:
            response.headers["Retry-After"] = "1"
        elif status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if not self.request.content.is_eof():
            response.force_close()  # or the rest of the body would be read as the next request
        return response

    def end_stream_with(self, refusal: Refusal) -> bytes:
        """Make the API's error event, for a stream whose status has been sent already."""
        assert self.api.error_event
        self.refusal = refusal
        return self.api.error_event(self.api.envelope(refusal, 502, self.count))


def json_response(
    body: JsonObject | bytes, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    """Make a reply of JSON, which may be encoded already."""
    all_headers = {"Server": SERVER_NAME, "Content-Type": "application/json", **(headers or {})}
    payload = body if isinstance(body, bytes) else json.dumps(body).encode()
    return web.Response(body=payload, status=status, headers=all_headers)
