"""Count each prompt in-process where that has proved right, and through vLLM otherwise."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, TypeVar

from admission.counting.bound import lower_bound, may_be_huge
from admission.counting.conversation import Conversation, Feature, Unsupported, prepare
from admission.counting.local import LocalTokenizer
from admission.counting.probes import PROBES
from admission.counting.prompts import Caller, Chat, Encode, Prompt, Text, TokenIds, certain_text
from admission.counting.remote import RemoteTokenizer, TooLongToCount
from admission.errors import Refusal, uncountable
from admission.logs import log
from admission.policy.limits import Count

Result = TypeVar("Result")

# Allowed for a count that no /tokenize can confirm: KServe may double a start token, say.
UNCONFIRMED_MARGIN = 8
# Work on less input than this is cheaper than the trip to a thread.
_INLINE_BYTES = 8192
_PLAIN = frozenset({Feature.TEXT, Feature.SPECIAL_TOKENS, Feature.CHAT})


async def off_loop_if_large(size: int, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if size > _INLINE_BYTES else work()


@dataclass(slots=True)
class _Tally:
    lengths: list[int]
    local_features: set[Feature]
    huge: list[Text]
    for_server: list[Text | Chat]


class Counter:
    def __init__(self, remote: RemoteTokenizer | None, local: LocalTokenizer | None) -> None:
        self.remote = remote
        self.local = local
        # What may be counted locally. With no /tokenize there is no other way, nor any check.
        self.trusted: frozenset[Feature] = frozenset(() if remote else Feature)
        # Why the local tokenizer is out of use, once it is.
        self.disagreement: str | None = None
        # The same, if it was a bill that showed it.
        self.billed_otherwise: str | None = None

    async def compare_with_server(self) -> None:
        if not (self.local and self.remote):
            return
        agreed = set()
        for feature, probes in PROBES.items():
            if all([await _agree(self.local, self.remote, probe) for probe in probes]):
                agreed.add(feature)
        if Feature.TEXT not in agreed:
            self.disagreement = "its token ids differ from /tokenize's"
        elif Feature.CHAT not in agreed:
            self.trusted = frozenset(agreed & _PLAIN)
        else:
            self.trusted = frozenset(agreed)

    def note_mismatch(self, count: Count, billed: int) -> None:
        """Give up the local tokenizer, if the count that the bill disagrees with was its own."""
        if count.source == "local" and not self.disagreement:
            self.trusted = frozenset()
            self.disagreement = f"it counted {count.total} tokens where the server billed {billed}"
            self.billed_otherwise = self.disagreement
            log("warning", "local_tokenizer_off", reason=self.disagreement)

    @property
    def unusable(self) -> str | None:
        """Why nothing can be counted, if that is so."""
        if self.disagreement and not self.remote:
            return f"--tokenizer does not match the server: {self.disagreement}"
        return None

    def encoder(self, caller: Caller) -> Encode:
        async def encode(texts: Sequence[str]) -> list[list[int]]:
            prompts = [Text(text, add_special_tokens=False) for text in texts]
            if self.remote and Feature.TEXT not in self.trusted:
                return await self.remote.ids_of_each(prompts, caller)
            local = self.local
            assert local
            size = sum(map(len, texts))
            return await off_loop_if_large(size, lambda: [local.ids(one) for one in prompts])

        return encode

    def text_count(self, prompts: Sequence[int], total: int, *, exact: bool) -> Count:
        """A count made with `encoder`, marked by where that counts."""
        return self._marked(prompts, total, {Feature.TEXT} & self.trusted, exact)

    async def count(self, prompts: Sequence[Prompt], caller: Caller, size: int, cap: int) -> Count:
        """Count the prompts of a request of `size` bytes, stopping early far beyond `cap`."""
        if may_be_huge(size, cap):
            bulk = await asyncio.to_thread(lambda: max(map(certain_text, prompts), key=len))
            if bound := await lower_bound(bulk, cap, self.encoder(caller)):
                return Count.lower_bound(bound)
        work = partial(self._sort, prompts, cap)
        tally = await off_loop_if_large(size if self.trusted else 0, work)
        # Tools, reasoning and documents show their size only once they are rendered.
        for text in tally.huge:
            if bound := await lower_bound(text.text, cap, self.encoder(caller)):
                return Count.lower_bound(bound)
            assert self.local
            tally.lengths.append(await asyncio.to_thread(self.local.length, text))
        if tally.for_server:
            assert self.remote
            tally.lengths += await self.remote.lengths(tally.for_server, caller)
        return self._marked(tally.lengths, sum(tally.lengths), tally.local_features)

    def _sort(self, prompts: Sequence[Prompt], cap: int) -> _Tally:
        """Count what can be counted here and now, and set the rest aside."""
        tally = _Tally([], set(), [], [])
        for prompt in prompts:
            if isinstance(prompt, TokenIds):
                tally.lengths.append(prompt.length)
                continue
            try:
                if not (self.local and self.trusted):
                    raise Unsupported("the local tokenizer is out of use")
                prepared, features = _prepare(prompt)
                if not features <= self.trusted:
                    raise Unsupported("it was not confirmed")
                text = self.local.render(prepared)
            except Unsupported as why:
                if not self.remote:
                    raise uncountable("messages", f"there is no /tokenize, and {why}") from None
                tally.for_server.append(prompt)
                continue
            tally.local_features |= features
            if may_be_huge(len(text.text), cap):
                tally.huge.append(text)
            else:
                tally.lengths.append(self.local.length(text))
        return tally

    def _marked(
        self, prompts: Sequence[int], total: int, local_features: set[Feature], exact: bool = True
    ) -> Count:
        if self.remote or not local_features:
            return Count(
                tuple(prompts), total, exact, source="local" if local_features else "server"
            )
        source: Final = "local" if local_features <= _PLAIN else "estimate"
        return Count(tuple(prompts), total, exact=False, margin=UNCONFIRMED_MARGIN, source=source)


def _prepare(prompt: Text | Chat) -> tuple[Text | Conversation, set[Feature]]:
    if isinstance(prompt, Text):
        return prompt, {Feature.SPECIAL_TOKENS if prompt.add_special_tokens else Feature.TEXT}
    conversation = prepare(prompt)
    return conversation, conversation.features


async def _agree(local: LocalTokenizer, remote: RemoteTokenizer, probe: Text | Chat) -> bool:
    try:
        return local.ids(local.render(_prepare(probe)[0])) == await remote.ids(probe, Caller())
    except (Unsupported, TooLongToCount):
        return False
    except Refusal as refusal:
        if refusal.blames_client:
            return False
        raise
