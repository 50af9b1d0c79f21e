"""The counter for a server that has /tokenize. A local tokenizer stands in where it is trusted."""

from collections.abc import Sequence
from functools import partial

from admission.core.count import LOOSE, Basis, Count
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED
from admission.core.server import Diagnosis
from admission.counting.bound import Opening, may_be_huge
from admission.counting.calls import TooLongToCount, map_bounded
from admission.counting.counter import (
    Counter,
    Draft,
    describe_local,
    draft_locally,
    encode_locally,
    local_length,
)
from admission.counting.prompts import TOKENIZE, Chat, Text, certain_text
from admission.counting.remote import Query, RemoteTokenizer
from admission.counting.trust import Trust
from admission.runtime import workers
from admission.runtime.logs import log


class ServerCounter(Counter):
    """Counts through the server, and in this process wherever `trust` allows."""

    def __init__(self, remote: RemoteTokenizer, trust: Trust | None = None) -> None:
        self.remote = remote
        self.trust = trust
        # A client's request showed the local tokenizer wrong, which the samples would miss again.
        self.is_disproved = False

    def count_of_encoded(self, lengths: Sequence[int], total: int, caller: Caller) -> Count:
        basis = Basis.TRUSTED if self._trust_for(caller) else Basis.SERVER
        return Count.of(lengths, basis, total)

    async def show(self, chat: Chat, caller: Caller) -> str:
        trust = self._trust_for(caller)
        if trust:
            rendering = await workers.run(caller.size, partial(trust.render, chat, caller))
            if rendering:
                crosscheck = rendering.crosscheck
                if crosscheck is None or await trust.confirms(crosscheck, rendering.style, caller):
                    return rendering.text.text
        return await self.remote.spelling(chat, caller)

    @property
    def disagreement(self) -> str | None:
        return self.trust.disagreement if self.trust else None

    def give_up_local(self, why: str) -> None:
        if self.trust and not self.trust.disagreement:
            self.trust.give_up(why)
            self.is_disproved = True
            log("warning", "local_tokenizer_off", reason=why)

    def describe(self) -> JsonObject:
        local = None
        if self.trust:
            local = describe_local(self.trust.local, self.trust.uses(), self.disagreement)
        return {"tokenize": True, "local": local}

    def diagnosis(self) -> Diagnosis:
        if not self.trust:
            return Diagnosis("ok", "tokenizer", "counts come from /tokenize")
        name = self.trust.local.name
        if self.disagreement:
            advice = "give --tokenizer what the server loads, or leave it out"
            return Diagnosis("FAIL", "tokenizer", f"{name}: {self.disagreement}; {advice}")
        if not self.trust.counts_text:
            text = f"/tokenize refused the texts that would test {name}, so it counts alone"
            return Diagnosis("note", "tokenizer", text)
        if self.trust.has_failed_a_crosscheck:
            text = (
                "--tokenizer agrees on text; /tokenize will count the chats that it renders wrongly"
            )
            return Diagnosis("note", "tokenizer", text)
        return Diagnosis("ok", "tokenizer", f"{name} agrees with /tokenize")

    def counts_locally(self, caller: Caller) -> bool:
        return self._trust_for(caller) is not None

    def _trust_for(self, caller: Caller) -> Trust | None:
        """Give the trust, unless the server must count for this caller."""
        if self.trust and self.trust.counts_text and caller.may_count_locally:
            return self.trust
        return None

    def _draft_prompt(self, prompt: Text | Chat, caller: Caller) -> Draft:
        trust = self._trust_for(caller)
        rendering = trust.render(prompt, caller) if trust else None
        if trust is None or rendering is None:
            return self._draft_for_the_server(prompt, caller)
        draft = draft_locally(trust.local, rendering.text, caller)
        if rendering.crosscheck:
            draft.crosscheck = rendering.crosscheck
            draft.style = rendering.style
            draft.query = self._query(prompt, caller)  # in case the crosscheck fails
        return draft

    def _draft_for_the_server(self, prompt: Text | Chat, caller: Caller) -> Draft:
        draft = Draft(query=self._query(prompt, caller))
        if may_be_huge(caller.size, caller.count_limit):
            text = certain_text(prompt)
            if may_be_huge(len(text), caller.count_limit):
                draft.opening = Opening.of(text, caller.count_limit)
        return draft

    def _query(self, prompt: Text | Chat, caller: Caller) -> Query:
        query = self.remote.query(prompt, caller)
        caller.expansion_limit.spend(len(query.payload))
        return query

    async def _finish_drafts(self, drafts: list[Draft], caller: Caller) -> Count:
        for draft in drafts:
            if self.trust and draft.is_local:
                await self._finish_locally(self.trust, draft, caller)
        queries = {index: draft.query for index, draft in enumerate(drafts) if draft.query}
        answers = await map_bounded(partial(self._ask_length, caller), list(queries.values()))

        lengths = [draft.length for draft in drafts]
        is_estimate = False
        for (index, query), answer in zip(queries.items(), answers, strict=True):
            if isinstance(answer, int):
                lengths[index] = answer
                continue
            estimate = await self._estimate(query, answer.at_least, caller)
            if isinstance(estimate, TooLongToCount):
                return Count.lower_bound(estimate.at_least, index)
            lengths[index] = estimate
            is_estimate = True

        is_local = any(draft.is_local for draft in drafts)
        count = Count.of(lengths, Basis.TRUSTED if is_local else Basis.SERVER)
        return count.within(LOOSE) if is_estimate else count

    async def _finish_locally(self, trust: Trust, draft: Draft, caller: Caller) -> None:
        """Settle a draft in this process. If its crosscheck fails, it is left for the server."""
        if draft.crosscheck and not await trust.confirms(draft.crosscheck, draft.style, caller):
            draft.is_local = False
            return
        draft.query = None
        draft.length = await local_length(trust.local, draft, caller)

    async def _ask_length(self, caller: Caller, query: Query) -> int | TooLongToCount:
        try:
            return await self.remote.length(query, caller)
        except TooLongToCount as stopped:
            return stopped.with_traceback(None)  # a traceback would hold the query

    async def _estimate(self, query: Query, at_least: int, caller: Caller) -> int | TooLongToCount:
        """Find the size of a prompt that its own route would not count, or else a lower bound."""
        if query.route != TOKENIZE:
            query = await self.remote.for_tokenize(query, caller)
            answer = await self._ask_length(caller, query)
            if isinstance(answer, int):
                return max(answer, at_least)
            at_least = max(answer.at_least, at_least)
        # Counting in pieces is costly, so it is only for a caller that needs the size.
        if caller.count_limit != UNLIMITED:
            return TooLongToCount(at_least)
        try:
            return max(await self.remote.length_in_pieces(query, caller, at_least), at_least)
        except TooLongToCount:
            return TooLongToCount(at_least)

    async def _encode(self, caller: Caller, texts: Sequence[str]) -> list[list[int]]:
        if trust := self._trust_for(caller):
            return await encode_locally(trust.local, texts, caller)
        prompts = [Text(text, add_special_tokens=False) for text in texts]
        return await self.remote.ids_of_each(prompts, caller)
