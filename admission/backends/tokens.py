"""Text to token ids and back, with the server's tokenizer, for comparing a run with its data."""

from functools import partial

from admission.backends.probe import Site
from admission.core.errors import invalid
from admission.core.job import Caller
from admission.core.jsonbody import encode
from admission.counting.calls import CountingCalls, are_ids
from admission.counting.prompts import Text
from admission.runtime import workers


class Tokens:
    """Each call has the keys of vLLM, SGLang and llama.cpp, which ignore one another's."""

    def __init__(self, site: Site, origin: str | None = None) -> None:
        self._local = site.tokenizer
        self._calls = CountingCalls(site.client, origin or site.engine)

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Give a text's token ids."""
        if self._local:
            prompt = Text(text, add_special_tokens)
            return await workers.run(len(text), partial(self._local.ids, prompt))
        request = {
            "prompt": text,
            "content": text,
            "add_special_tokens": add_special_tokens,
            "add_special": add_special_tokens,
        }
        reply = await self._calls.ask("/tokenize", encode(request), Caller())
        ids = reply.get("tokens")
        if not are_ids(ids):
            raise self._calls.failed("/tokenize", "answered with no list of tokens")
        return ids

    async def decode(self, ids: list[int], caller: Caller) -> str:
        """Give the text of some token ids."""
        if not (are_ids(ids) and min(ids) >= 0 and max(ids) < 2**31):
            raise invalid("The prompt is not a list of token ids.")
        if self._local:
            return await workers.run(len(ids), partial(self._local.text, ids))
        reply = await self._calls.ask("/detokenize", encode({"tokens": ids}), caller)
        return str(reply.get("prompt") or reply.get("content") or reply.get("text") or "")
