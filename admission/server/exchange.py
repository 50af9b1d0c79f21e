"""One request's record, and the headers and errors that the client sees from it."""

import json
import random
import re
import time
from dataclasses import dataclass, field

from aiohttp import web

from admission.dialects.routes import DecisionRoute, Route
from admission.errors import Refusal
from admission.gate import Verdict
from admission.jsonbody import JsonObject

SERVER_NAME = "admission-proxy"
_PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


@dataclass(slots=True)
class Exchange:
    request: web.BaseRequest
    route: Route
    id: str
    started: float = field(default_factory=time.perf_counter)
    # What the gate found. Under --shadow it is not acted on.
    verdict: Verdict | None = None
    # The error that the client was sent, or that cut its reply.
    refusal: Refusal | None = None
    status: int | None = None
    # Whether the body sent on had its output limit set.
    rewritten: bool = False
    billed: int | None = None
    count_seconds: float | None = None
    sent_at: float | None = None
    client_left: bool = False

    @classmethod
    def begin(cls, request: web.BaseRequest, route: Route) -> "Exchange":
        given = request.headers.get("X-Request-Id", "")
        return cls(
            request,
            route,
            given if _PLAIN_ID.fullmatch(given) else f"{random.getrandbits(64):016x}",
        )

    def headers(self) -> dict[str, str]:
        headers = {"X-Request-Id": self.id}
        if isinstance(self.route, DecisionRoute):
            headers["X-TypeSafe-Request-Id"] = self.id  # typesafe-sdk raises without it
        if self.verdict and (count := self.verdict.count):
            headers["X-Admission-Prompt-Tokens"] = str(count.longest)
            headers["X-Admission-Total-Tokens"] = str(count.total)
            if not count.exact:
                headers["X-Admission-Exact"] = "false"
            if self.rewritten and self.verdict.output:
                headers["X-Admission-Max-Tokens"] = str(self.verdict.output.tokens)
        return headers

    def reply(self, body: JsonObject, status: int = 200) -> web.Response:
        return json_response(body, status, self.headers())

    def refuse(self, refusal: Refusal, refusal_status: int) -> web.Response:
        self.refusal = refusal.detached()
        status = refusal.status(too_long=refusal_status, invalid=self.route.invalid_status)
        count = self.verdict.count if self.verdict else None
        response = self.reply(self.route.envelope(refusal, status, count), status)
        response.headers["X-Admission-Code"] = refusal.code.value
        if status == 503:
            response.headers["Retry-After"] = "1"
        elif status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if not self.request.content.is_eof():
            response.force_close()
        return response


def json_response(
    body: JsonObject, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    named = {"Server": SERVER_NAME, "Content-Type": "application/json", **(headers or {})}
    return web.Response(body=json.dumps(body).encode(), status=status, headers=named)
