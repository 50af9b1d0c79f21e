"""The shim's counted routes."""

import sys
from dataclasses import replace
from functools import partial
from typing import NoReturn

from admission.apis.decisionbody import parse_decision
from admission.backends.shim import decisions
from admission.backends.shim.counting import count_decision
from admission.backends.shim.multipart import parse_form
from admission.backends.shim.rendering import Decision, Shim
from admission.backends.shim.trim import check_not_cut, refusal_if_it_would_cut
from admission.core.api import Api
from admission.core.count import Count
from admission.core.endpoint import Cuts, Endpoint, Identity, Measurement, PendingCount
from admission.core.errors import Refusal, invalid, not_ready
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, footprint
from admission.counting.calls import TooLongToCount
from admission.counting.tokenizing import Tokenizing

# While it is counted, a decision is held as read, as rendered, and as sent to be tokenized.
_COPIES = 3


class DecisionEndpoint(Endpoint[Decision]):
    """/v1/systemone. The shim's own code renders the prompts, and vLLM's tokenizer counts them."""

    needs_skeletons = False

    def __init__(self, api: Api, identity: Identity, shim: Shim, tokenizing: Tokenizing) -> None:
        super().__init__(api, identity, Cuts.UNASKED)
        self.shim = shim
        self._tokenizing = tokenizing

    def parse(self, body: bytes, content_type: str) -> JsonObject:
        if content_type.lower().startswith("multipart/form-data"):
            return parse_form(self.shim, body, content_type)
        return parse_decision(body)

    def read(self, body: JsonObject) -> Job[Decision]:
        return decisions.read(self.shim, body)

    def count(self, job: Job[Decision], caller: Caller) -> PendingCount:
        (decision,) = job.prompts
        caller = replace(caller, brings_key=False)  # the shim sends vLLM none
        texts = decision.record, *decision.images, *(box.text for box in decision.box_prompts)
        size = sum(map(sys.getsizeof, texts)) + footprint(decision.questions)
        return PendingCount(_COPIES * size, partial(self._finish, decision, caller))

    def check_reply(self, count: Count, payload: bytes) -> None:
        check_not_cut(self.shim, count, payload)

    async def _finish(self, decision: Decision, caller: Caller) -> Measurement:
        counter = self._tokenizing.counter
        try:
            count = await count_decision(decision, self.shim, counter, caller)
        except TooLongToCount as stopped:
            count = Count.lower_bound(stopped.at_least)
        except Refusal as refusal:
            raise self._in_the_shims_terms(refusal) from None
        window = self._tokenizing.window_of(caller.model)
        cut = None
        # If the cap refuses it first, measuring the record would be a needless second pass.
        the_cap_refuses = caller.cap < min(count.longest, window.model_len)
        if not count.is_lower_bound and not the_cap_refuses:
            cut = await refusal_if_it_would_cut(decision, count, self.shim, counter.encoder(caller))
        return Measurement(count, window, refusal=cut, unread=decision.unread)

    def _in_the_shims_terms(self, refusal: Refusal) -> Refusal:
        """Restate an error of vLLM's. The model's name was the shim's choice, not the client's."""
        if refusal.server_body is None:
            return refusal
        if refusal.server_status == 404:
            model = self.shim.health.model
            return not_ready(f"vLLM does not serve {model!r}, the model the shim asks for")
        return invalid(refusal.message)


class OpenAiDecisionEndpoint(DecisionEndpoint):
    """OpenAI's /v1/decisions, which the shim maps onto /v1/systemone."""

    def read(self, body: JsonObject) -> Job[Decision]:
        return decisions.read_openai(self.shim, body)


class UntestedEndpoint(Endpoint[Decision]):
    """A route of a shim that cannot be counted for yet. It says only where a request would go."""

    def parse(self, body: bytes, content_type: str) -> NoReturn:
        self._refuse()

    def read(self, body: JsonObject) -> NoReturn:
        self._refuse()

    def count(self, job: Job[Decision], caller: Caller) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise not_ready("the shim has not been tested")
