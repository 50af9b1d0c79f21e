"""The calls that one preflight makes, and what each of Ollama's errors means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from admission.backends.ollama import embeddings
from admission.backends.ollama.models import Model, Models
from admission.backends.ollama.rendering import RENDER_ONLY, rendered_in
from admission.core.errors import count_failed, invalid
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode, merged
from admission.runtime.client import Answer

_TOO_LONG = re.compile(
    r"exceeds? (?:the |model's |maximum |available )*context|exceed_context_size"
)
# From 0.30 the error has the sizes, in the words of whichever engine runs the model.
_TRUE_SIZE = re.compile(r'(?:n_prompt_tokens\\?":\s*|input (?:length )?\()(\d+)')
# Ollama answers these mistakes of a client's with a 500 or a 501.
_CLIENTS_MISTAKE = re.compile(
    r"must be of (?:type|an array)|^template: |invalid format|not support|image"
)
_ADVICE_ON_TOOLS = (
    "Choose a model whose template shows tools, or make one with a TEMPLATE that uses .Tools."
)


class TooLong(Exception):
    """Ollama has rejected a prompt for its length."""

    def __init__(self, index: int, size: int) -> None:
        # Which of the request's prompts it was.
        self.index = index
        # It is 0 where the server did not say.
        self.size = size


@dataclass(frozen=True)
class Runner:
    """Sends prompts to one model. Each has the client's options, lest the model be reloaded."""

    models: Models
    model: Model
    path: str
    # These two are encoded objects. The first alone would load the model, and run nothing.
    loading_fields: bytes
    caller: Caller
    further_fields: bytes = b"{}"

    async def load(self) -> None:
        """Have the model loaded."""
        await self.models.calls.ask(self.path, self.loading_fields, self.caller)

    async def run(self, prompt: bytes, index: int) -> JsonObject:
        """Run the encoded fields of the prompt at `index`, and give the reply."""
        return await self._run(self.path, merged(prompt, self.further_fields), index)

    async def embed_together(self, texts: bytes, sizes: Sequence[int]) -> list[JsonObject] | None:
        """Embed an encoded list of texts in one call. It gives None unless they all went well."""
        answer = await self.send(self.path, b'{"truncate":false,"input":%s}' % texts)
        return embeddings.shared_out(answer.body, sizes) if answer.status == 200 else None

    async def run_text(self, text: str) -> JsonObject:
        """Run a text with no template around it."""
        fields = encode({"prompt": text, "raw": True, "truncate": False})
        return await self._run("/api/generate", fields, 0)

    async def render(self, prompt: bytes) -> str:
        """Give the text that a prompt's encoded fields render to, without running it."""
        fields = merged(prompt, self.further_fields, encode(RENDER_ONLY))
        answer = await self.send(self.path, fields)
        return rendered_in(answer.body) or ""

    async def send(self, path: str, fields: bytes) -> Answer:
        """Send encoded fields after the loading fields, and give whatever comes back."""
        return await self.models.calls.send(path, merged(self.loading_fields, fields), self.caller)

    async def _run(self, path: str, fields: bytes, index: int) -> JsonObject:
        answer = await self.send(path, fields)
        if answer.status != 200:
            raise await self._failure(path, answer, index)
        reply = answer.body
        if path == "/api/embed":
            reply = embeddings.packed(reply)
        if not isinstance(reply.get("prompt_eval_count"), int):
            raise self.models.calls.failed(path, "answered with no count")
        return reply

    async def _failure(self, path: str, answer: Answer, index: int) -> Exception:
        complaint = answer.complaint[:500]
        if answer.status in (400, 500) and _TOO_LONG.search(complaint):
            size = _TRUE_SIZE.search(complaint)
            return TooLong(index, int(size[1]) if size else 0)
        if answer.status >= 500 and _CLIENTS_MISTAKE.search(complaint):
            return invalid(f"The server rejects this request: {complaint}")
        if answer.status == 500:
            # Only the error of a request with no prompt is sure to be fit for the log.
            loading = await self.send(path, b"{}")
            if loading.status == 500:
                return count_failed(f"the model does not load: {loading.complaint[:500]}")
        if complaint.endswith("does not support tools"):
            return invalid(f"{complaint}. {_ADVICE_ON_TOOLS}", "tools")
        return self.models.calls.blame(path, answer, self.caller)
