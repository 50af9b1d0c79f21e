"""Endpoints that read a body as vLLM does. KServe and a generic server have the same fields."""

from dataclasses import dataclass
from typing import TypeVar

from admission.backends.probe import Site
from admission.core.api import Api
from admission.core.endpoint import Cuts, Endpoint, Identity, PendingCount
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject
from admission.counting.prompts import Prompt
from admission.counting.readers.fields import check_fields
from admission.counting.tokenizing import Tokenizing

Form = TypeVar("Form")


@dataclass(frozen=True)
class Shared:
    """What all the endpoints of one server have in common."""

    site: Site
    identity: Identity
    cuts: Cuts
    tokenizing: Tokenizing
    first_model: str | None = None


class VllmStyleEndpoint(Endpoint[Form]):
    """It refuses vLLM's unsafe fields, and leaves the rest of a body to its API's reader."""

    def __init__(self, api: Api, reader: Reader[Form], shared: Shared) -> None:
        super().__init__(api, shared.identity, shared.cuts)
        self.tokenizing = shared.tokenizing
        self._reader = reader
        self._site = shared.site

    def read(self, body: JsonObject) -> Job[Form]:
        check_fields(body, self._site.settings.logits_processor_pattern)
        return self._reader(body)


class TokenizedEndpoint(VllmStyleEndpoint[Prompt]):
    """The usual endpoint, whose prompts are texts, chats or token ids."""

    def count(self, job: Job[Prompt], caller: Caller) -> PendingCount:
        return self.tokenizing.count(job.prompts, caller)

    async def show(self, job: Job[Prompt], caller: Caller) -> str:
        return await self.tokenizing.show(job.prompts, caller)
