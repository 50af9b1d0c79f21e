"""A counted route of Ollama's. Each is restated as a native request, and counted by a preflight."""

from admission.backends.ollama.fields import parse_as_go
from admission.backends.ollama.models import Models
from admission.backends.ollama.native import Native
from admission.backends.ollama.preflight import Preflight
from admission.backends.ollama.rendering import render
from admission.core.api import Api
from admission.core.endpoint import Cuts, Endpoint, Identity, PendingCount
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject


class OllamaEndpoint(Endpoint[Native]):
    """A route that generates, or one that embeds."""

    def __init__(
        self,
        api: Api,
        reader: Reader[Native],
        identity: Identity,
        models: Models,
        *,
        generates: bool,
    ) -> None:
        cuts = Cuts.UNASKED | Cuts.BY_SLIDING if generates else Cuts.UNASKED
        super().__init__(api, identity, cuts)
        self.needs_skeletons = generates  # a text to embed meets no template
        self._reader = reader
        self._models = models

    def parse(self, body: bytes, content_type: str) -> JsonObject:
        return parse_as_go(body)

    def read(self, body: JsonObject) -> Job[Native]:
        return self._reader(body)

    def count(self, job: Job[Native], caller: Caller) -> PendingCount:
        preflight = Preflight(self._models, job, caller)
        return PendingCount(preflight.weight, preflight.run)

    async def show(self, job: Job[Native], caller: Caller) -> str:
        (prompt,) = job.prompts
        return await render(self._models, prompt, caller)
