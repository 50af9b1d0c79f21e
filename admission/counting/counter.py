"""Count each prompt in-process where that has proved right, and through the server otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from admission.apis.reading import in_the_form_of
from admission.apis.skeleton import with_media_as_text
from admission.core.count import LOOSE, Basis, Count
from admission.core.errors import Refusal, not_ready, uncountable
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, utf8
from admission.core.limits import UNLIMITED
from admission.core.server import Diagnosis
from admission.counting.bound import Opening, check_can_tokenize, may_be_huge
from admission.counting.calls import TooLongToCount, map_bounded
from admission.counting.conversation import Conversation, Feature, Style, Unsupported, prepare
from admission.counting.local import LocalTokenizer
from admission.counting.messages import as_chat
from admission.counting.probes import PROBES
from admission.counting.prompts import Chat, Encode, Prompt, Text, TokenIds, certain_text
from admission.counting.remote import Query, RemoteTokenizer
from admission.runtime import workers
from admission.runtime.logs import log

# Allowed for a count that no /tokenize can confirm: KServe may double a start token, say.
UNCONFIRMED_MARGIN = 8
_PLAIN = frozenset({Feature.TEXT, Feature.SPECIAL_TOKENS, Feature.CHAT, Feature.SDK_FIELDS})


@dataclass(slots=True)
class Draft:
    """A count as far as it can be made with no call. It keeps none of the parsed request."""

    lengths: list[int] = field(default_factory=list)
    local_features: set[Feature] = field(default_factory=set)
    # By the prompt's index. A huge one is tokenized only if its opening does not rule it out.
    openings: dict[int, Opening] = field(default_factory=dict)
    huge: dict[int, tuple[bytes, bool]] = field(default_factory=dict)
    queries: dict[int, Query] = field(default_factory=dict)
    # The bytes that those hold.
    weight: int = 0


class PromptCounter:
    def __init__(self, remote: RemoteTokenizer | None, local: LocalTokenizer | None) -> None:
        self.remote = remote
        self.local = local
        self._style = local.style if local else Style()
        # Why the local tokenizer is out of use, once it is.
        self.disagreement: str | None = None
        # A client's request showed it against /tokenize. The probes would miss that again.
        self.disproved = False

    @property
    def trusted(self) -> frozenset[Feature]:
        """What may be counted locally. With no /tokenize there is no other way, nor any check."""
        if self.disagreement:
            return frozenset()
        if not self.remote:
            return frozenset(Feature)
        return frozenset(self.remote.facts.get("trusted", ()))

    async def compare_with_server(self, model: str | None) -> None:
        if not (self.local and self.remote) or self.disagreement:
            return
        caller = Caller(model)
        self._style = self.local.style
        if not await self._agrees(Feature.CONTENT_PARTS, caller):
            self._style = replace(self.local.style, takes_parts=True)
            if not await self._agrees(Feature.CONTENT_PARTS, caller):
                self._style = self.local.style
        agreed = frozenset([feature for feature in PROBES if await self._agrees(feature, caller)])
        if Feature.TEXT not in agreed:
            self.disagreement = "its token ids differ from /tokenize's"
        elif Feature.CHAT not in agreed:
            self.remote.facts.put("trusted", agreed & {Feature.TEXT, Feature.SPECIAL_TOKENS})
        else:
            self.remote.facts.put("trusted", agreed)

    def give_up_local(self, why: str) -> None:
        if not self.disagreement:
            self.disagreement, self.disproved = why, bool(self.remote)
            log("warning", "local_tokenizer_off", reason=why)

    def describe(self) -> JsonObject:
        local = self.local and {
            "tokenizer": self.local.name,
            "engine": self.local.engine,
            "in_use": bool(self.trusted),
            "used_for": sorted(self.trusted),
            "disagreement": self.disagreement,
        }
        return {"tokenize": self.remote is not None, "local": local}

    def diagnosis(self) -> Diagnosis:
        if not self.local:
            return Diagnosis("ok", "tokenizer", "counts come from /tokenize")
        if not self.remote:
            text = "no /tokenize can confirm --tokenizer, so counts are inexact"
            return Diagnosis("note", "tokenizer", text)
        if self.disagreement:
            advice = "give --tokenizer what the server loads, or leave it out"
            return Diagnosis(
                "FAIL", "tokenizer", f"{self.local.name}: {self.disagreement}; {advice}"
            )
        if left := ", ".join(sorted(set(Feature) - self.trusted - {Feature.OTHER})):
            text = f"--tokenizer agrees on text; /tokenize will count requests with {left}"
            return Diagnosis("note", "tokenizer", text)
        return Diagnosis("ok", "tokenizer", f"{self.local.name} agrees with /tokenize")

    def encoder(self, caller: Caller) -> Encode:
        async def encode(texts: Sequence[str]) -> list[list[int]]:
            prompts = [Text(text, add_special_tokens=False) for text in texts]
            if self.remote and Feature.TEXT not in self._trusted_for(caller):
                return await self.remote.ids_of_each(prompts, caller)
            work = partial(self._local_ids, prompts, caller.count_limit)
            return await workers.run(sum(map(len, texts)), work)

        return encode

    def text_count(self, prompts: Sequence[int], total: int, caller: Caller) -> Count:
        """A count made with `encoder`, marked by where that counts."""
        return self._marked(prompts, {Feature.TEXT} & self._trusted_for(caller), total)

    def draft(self, prompts: Sequence[Prompt], caller: Caller) -> Draft:
        """Do all the work on the prompts of a request that needs no call."""
        draft, trusted = Draft(), self._trusted_for(caller)
        suspect = may_be_huge(caller.size, caller.count_limit)
        for index, prompt in enumerate(prompts):
            workers.checkpoint()
            draft.lengths.append(prompt.length if isinstance(prompt, TokenIds) else 0)
            if isinstance(prompt, TokenIds):
                continue
            text = self._render(prompt, trusted, draft.local_features)
            caller.allowance.spend(len(text.text) if text and index else 0)
            if text and not may_be_huge(len(text.text), caller.count_limit):
                assert self.local
                draft.lengths[index] = self.local.length(text)
                continue
            if text:
                draft.huge[index] = utf8(text.text), text.add_special_tokens
                draft.weight += len(draft.huge[index][0])
            else:
                assert self.remote
                draft.queries[index] = self.remote.query(prompt, caller)
                draft.weight += len(caller.allowance.spent_on(draft.queries[index].payload))
            bulk = text.text if text else certain_text(prompt) if suspect else ""
            if may_be_huge(len(bulk), caller.count_limit):
                draft.openings[index] = Opening.of(bulk, caller.count_limit)
                draft.weight += len(draft.openings[index].start)
        return draft

    async def finish(self, draft: Draft, caller: Caller) -> Count:
        lengths = draft.lengths
        for index, opening in draft.openings.items():
            if bound := await self._bound(opening, caller):
                return Count.lower_bound(bound, index)
        for index, (raw, special) in draft.huge.items():
            work = partial(self._local_length, raw, special, caller.count_limit)
            lengths[index] = await workers.run(len(raw), work)
        slack = None
        if draft.queries:
            counted = await map_bounded(partial(self._ask, caller), list(draft.queries.values()))
            for (index, query), length in zip(draft.queries.items(), counted, strict=True):
                if isinstance(length, int):
                    lengths[index] = length
                elif estimate := await self._estimate(query, caller, length.at_least):
                    lengths[index], slack = estimate, LOOSE
                else:
                    return Count.lower_bound(length.at_least, index)
        return self._marked(lengths, draft.local_features).within(slack)

    async def lengths(self, prompts: Sequence[Prompt], caller: Caller) -> tuple[int, ...]:
        """Count a few small prompts of the proxy's own."""
        return (await self.finish(self.draft(prompts, caller), caller)).prompts

    async def show(self, prompt: Prompt, caller: Caller) -> str:
        """A skeleton's prompt, as text or as tokens."""
        if isinstance(prompt, Chat):
            with in_the_form_of("Messages", "messages"):
                # No route that is on by default renders the Messages API.
                request = prompt.request if prompt.route == "/tokenize" else as_chat(prompt.request)
            chat = Chat(request | {"messages": with_media_as_text(request["messages"])})
            render = partial(self._render, chat, self._trusted_for(caller), set())
            if not (text := await workers.run(caller.size, render)):
                assert self.remote
                return await self.remote.spelling(chat, caller)
            prompt = text
        return prompt.text if isinstance(prompt, Text) else ""

    async def _bound(self, opening: Opening, caller: Caller) -> int | None:
        try:
            return await opening.lower_bound(caller.count_limit, self.encoder(caller))
        except TooLongToCount as stopped:
            return stopped.at_least

    async def _ask(self, caller: Caller, query: Query) -> int | TooLongToCount:
        assert self.remote
        try:
            return await self.remote.length(query, caller)
        except TooLongToCount as stopped:
            return stopped.with_traceback(None)

    async def _estimate(self, query: Query, caller: Caller, at_least: int) -> int | None:
        """The size of a prompt that is too long for /tokenize, where the caller must have one."""
        if not self.remote or caller.count_limit != UNLIMITED:
            return None
        try:
            return max(await self.remote.length_in_pieces(query, caller, at_least), at_least)
        except TooLongToCount:
            return None

    def _trusted_for(self, caller: Caller) -> frozenset[Feature]:
        return self.trusted if caller.may_count_locally or not self.remote else frozenset()

    def _render(
        self, prompt: Text | Chat, trusted: frozenset[Feature], used: set[Feature]
    ) -> Text | None:
        """The prompt as text, or None if the server must count it."""
        try:
            if not (self.local and trusted):
                raise Unsupported("the local tokenizer is out of use")
            prepared, features = self._prepare(prompt)
            if not features <= trusted:
                return None
            text = self.local.render(prepared)
        except Unsupported as why:
            if self.remote:
                return None
            if self.disagreement:
                raise not_ready(f"--tokenizer does not match: {self.disagreement}") from None
            raise uncountable("messages", f"there is no /tokenize, and {why}") from None
        used |= features
        return text

    def _prepare(self, prompt: Text | Chat) -> tuple[Text | Conversation, set[Feature]]:
        if isinstance(prompt, Text):
            return prompt, {Feature.SPECIAL_TOKENS if prompt.add_special_tokens else Feature.TEXT}
        conversation = prepare(prompt, self._style)
        return conversation, conversation.features

    def _local_ids(self, prompts: Sequence[Text], reach: int) -> list[list[int]]:
        assert self.local
        ids = []
        for prompt in prompts:
            workers.checkpoint()
            check_can_tokenize(prompt.text, reach)
            ids.append(self.local.ids(prompt))
        return ids

    def _local_length(self, raw: bytes, special: bool, reach: int) -> int:
        assert self.local
        check_can_tokenize(text := raw.decode(), reach)
        return self.local.length(Text(text, special))

    def _marked(
        self, prompts: Sequence[int], local_features: set[Feature], total: int | None = None
    ) -> Count:
        count = Count.of(prompts, Basis.LOCAL if local_features else Basis.SERVER, total)
        if self.remote or not local_features:
            return count
        # A batch may be padded to its longest.
        margin, most = UNCONFIRMED_MARGIN, (count.longest + UNCONFIRMED_MARGIN) * len(prompts)
        bills = range(count.total - margin * len(prompts), most + 1)
        count = replace(count, usage_range=bills, basis=Basis.ESTIMATE, margin=margin)
        return count.within(None if local_features <= _PLAIN else LOOSE)

    async def _agrees(self, feature: Feature, caller: Caller) -> bool:
        """Whether the two count the feature's probes alike. A probe that both reject is alike."""
        counts = [(self._ours(one), await self._theirs(one, caller)) for one in PROBES[feature]]
        return all(ours == theirs for ours, theirs in counts) and any(ours for ours, _ in counts)

    def _ours(self, probe: Text | Chat) -> list[int] | int | None:
        assert self.local
        try:
            ids = self.local.ids(self.local.render(self._prepare(probe)[0]))
        except Unsupported:
            return None
        return ids if _gives_ids(probe) else len(ids)

    async def _theirs(self, probe: Text | Chat, caller: Caller) -> list[int] | int | None:
        assert self.remote
        try:
            if _gives_ids(probe):
                return await self.remote.ids(probe, caller)
            return await self.remote.length(self.remote.query(probe, caller), caller)
        except TooLongToCount:
            return None
        except Refusal as refusal:
            # The Messages route may be behind a key that only the clients have.
            if refusal.blames_client or not (_gives_ids(probe) or refusal.is_delay):
                return None
            raise


def _gives_ids(probe: Text | Chat) -> bool:
    return isinstance(probe, Text) or probe.route == "/tokenize"
