"""A gate and an endpoint with no server behind them. Each word is a token."""

from dataclasses import replace

from admission.apis.common import CHAT
from admission.backends.probe import stand_in
from admission.backends.routes import Route
from admission.core.count import Basis, Count
from admission.core.endpoint import Cuts, Endpoint, Identity, Measurement, PendingCount
from admission.core.job import Job
from admission.core.jsonbody import encode
from admission.core.limits import Window
from admission.core.output import OutputAsk
from admission.gate.request import Request

PENDING_WEIGHT = 1000


class WordEndpoint(Endpoint):
    """Its attributes say how it behaves, and what it has been asked."""

    def __init__(self, cuts=Cuts.NEVER):
        super().__init__(CHAT, Identity("words", "http://127.0.0.1:1", None), cuts)
        self.unread_roles = ()
        # Fields that replace those of each job, and of each measurement.
        self.job = {}
        self.measured = {}
        # By the name of the method that is to raise them.
        self.faults = {}
        self.callers = {"prepare": [], "count": [], "show": []}
        self.content_types = []

    def _called(self, method, caller):
        self.callers[method].append(caller)
        if method in self.faults:
            raise self.faults[method]

    async def prepare(self, caller):
        self._called("prepare", caller)

    def parse(self, body, content_type):
        self.content_types.append(content_type)
        return super().parse(body, content_type)

    def read(self, body):
        field = "messages" if "messages" in body else "input"
        prompts = [body[field]] if body[field] else []
        ask = OutputAsk("max_tokens", body.get("max_tokens"))
        return replace(Job(prompts, field, ask, model=body.get("model")), **self.job)

    def count(self, job, caller):
        async def finish():
            count = Count.of([words], Basis.SERVER)
            return replace(Measurement(count, Window(100)), **self.measured)

        self._called("count", caller)
        words = len(self._render(job).split())
        return PendingCount(PENDING_WEIGHT, finish)

    async def show(self, job, caller):
        self._called("show", caller)
        return self._render(job)

    def _render(self, job):
        (messages,) = job.prompts
        shown = [turn["content"] for turn in messages if turn["role"] not in self.unread_roles]
        return " ".join(shown)

    def route(self, **server):
        known = replace(stand_in(self.identity.origin, {}), **server)
        return Route("/prefix" + self.api.name, self.api, known, self.identity.origin, None, self)


def chat_of(size=3, before=(), **fields):
    """A chat whose last message has so many words, after one of a word in each role `before`."""
    messages = [{"role": role, "content": f"{role}{index}"} for index, role in enumerate(before)]
    return {"messages": [*messages, {"role": "user", "content": "a " * size}], **fields}


def request_of(body, **fields):
    return Request(body if isinstance(body, bytes) else encode(body), **fields)
