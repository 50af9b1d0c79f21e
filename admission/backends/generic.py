"""Any other server with OpenAI's API. It has no /tokenize, so --tokenizer alone counts for it."""

from dataclasses import dataclass
from typing import ClassVar, Self

from admission.backends.base import Ailing, Probe, required_length
from admission.backends.tokenizing import HELPERS, Tokenizing, read_lengths
from admission.counting.counter import PromptCounter
from admission.counting.local import LocalTokenizer
from admission.counting.probes import TEXTS
from admission.counting.prompts import Caller, Text
from admission.dialects import chat, completions, messages, pooling, responses
from admission.dialects.replies import ReplyScanner
from admission.errors import not_ready, uncountable
from admission.jsonbody import JsonObject, encode
from admission.model import Api, Job

_TEST_SECONDS = 60
_TEST_TEXT = " ".join(TEXTS[:4])


@dataclass(frozen=True, eq=False, kw_only=True)
class Unconfirmed(Tokenizing):
    """A server whose counts nothing but its bills can check."""

    # Follows the server's address in the message that asks for --tokenizer.
    why_no_tokenize: ClassVar[str]

    origin: str

    @staticmethod
    async def read_models(probe: Probe, origin: str) -> dict[str, int | None] | None:
        """Each model's length, or None if the server is of another kind."""
        raise NotImplementedError

    async def tested(self, tokenizer: LocalTokenizer) -> Self:
        """This server, once its bills have shown what they can about the count."""
        raise NotImplementedError

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        site, models = probe.site, await cls.read_models(probe, origin)
        if models is None:
            return None
        if not site.tokenizer:
            raise not_ready(
                f"{origin} {cls.why_no_tokenize}; "
                "pass --tokenizer with the model's hub name or folder"
            )
        shortest = min(filter(None, models.values()), default=None)
        found = cls(
            site=site,
            origin=origin,
            models=models,
            model_len=required_length(site, origin, shortest),
            counter=PromptCounter(None, site.tokenizer),
        )
        return await found.tested(site.tokenizer)

    async def recheck(self, probe: Probe) -> Self | None:
        if await self.read_models(probe, self.origin) != self.models:
            return None
        self.check_counter()
        return self

    def read(self, api: Api, body: JsonObject) -> Job[object]:
        if api is messages.API:
            raise uncountable("messages", "the server has no route that counts a Messages request")
        return super().read(api, body)

    def check_counter(self) -> None:
        """A bill that showed the count too low stands until the server goes away or changes."""
        if self.counter.disagreement:
            why = f"--tokenizer does not match the server: {self.counter.disagreement}"
            raise Ailing(self, why, spared=HELPERS)

    async def bill_for(self, path: str, request: JsonObject) -> int | None:
        """Run one tiny request, and give its bill if it has one."""
        payload = encode(self.first_model | request)
        answer = await self.site.client.call(self.origin, path, payload, timeout=_TEST_SECONDS)
        return ReplyScanner.bill_in(encode(answer.body))


@dataclass(frozen=True, eq=False, kw_only=True)
class Generic(Unconfirmed):
    kind = "generic"
    why_no_tokenize = "has OpenAI's API, but no /tokenize that counts as vLLM's does"
    apis = (
        chat.API,
        chat.BATCH_API,
        completions.API,
        responses.API,
        messages.API,
        pooling.EMBEDDINGS_API,
        pooling.POOLING_API,
        pooling.CLASSIFY_API,
        *HELPERS,
    )

    @staticmethod
    async def read_models(probe: Probe, origin: str) -> dict[str, int | None] | None:
        """None unless it is healthy and has OpenAI's list of models, perhaps behind a key."""
        health, listing = [await probe.get(origin, path) for path in ("/health", "/v1/models")]
        lists_models = isinstance(listing.body.get("data"), list)
        if health.status >= 500 or not (
            lists_models or health.status == 200 < listing.status == 401
        ):
            return None
        return read_lengths(await probe.model_cards(origin))

    async def tested(self, tokenizer: LocalTokenizer) -> Self:
        if self.site.may_run:
            await self._test_count()
        return self

    async def _test_count(self) -> None:
        draft = self.counter.draft([Text(_TEST_TEXT, True)], Caller(), 0)
        count = await self.counter.finish(draft, Caller())
        billed = await self.bill_for("/v1/completions", {"prompt": _TEST_TEXT, "max_tokens": 1})
        if billed and not count.agrees_with(billed):
            why = f"it counted {count.total} tokens in a test where the server billed {billed}"
            self.counter.give_up_local(why)
            self.check_counter()
