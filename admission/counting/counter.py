"""Count the tokens in a request's prompts.

A count is made in two steps, because a parsed request can take many times its bytes:

1. `draft` does all that needs no call, on a worker thread. It tokenizes what it may count in this
   process, and turns the rest into the bytes of calls. After it, the parsed request is dropped.
2. `finish` makes those calls, and adds the results up.

A text that may be far too long is not tokenized whole. The draft keeps its opening, and `finish`
first tries to show from that alone that the prompt cannot fit (see bound.py).

This module has what the two counters share. `ServerCounter` is for a server that has /tokenize. On
vLLM it also counts in this process, as far as trust.py allows, and its counts are exact either way.
`EstimatingCounter` is for a server with no /tokenize. Nothing can confirm its counts beforehand, so
they are estimates.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from admission.core.count import Count
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, utf8
from admission.core.server import Diagnosis
from admission.counting.bound import Opening, check_can_tokenize, may_be_huge
from admission.counting.calls import TooLongToCount
from admission.counting.conversation import Style
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Chat, Encode, Prompt, Text, TokenIds
from admission.counting.remote import Query
from admission.counting.trust import Crosscheck
from admission.runtime import workers


@dataclass(frozen=True, slots=True)
class HugeText:
    """A rendered prompt that waits to be tokenized. As a str, one emoji would quadruple it."""

    encoded: bytes
    add_special_tokens: bool


@dataclass(slots=True)
class Draft:
    """One prompt's count, as far as it can be made with no call."""

    # Known at once for token ids, and for a text of ordinary size that was rendered here.
    length: int = 0
    is_local: bool = False
    huge_text: HugeText | None = None
    opening: Opening | None = None
    # The call that has the server count it.
    query: Query | None = None
    # If it has a crosscheck, it is counted locally only if that confirms its style.
    crosscheck: Crosscheck | None = None
    style: Style | None = None
    # Every server renders it as the template says.
    is_plain: bool = True

    @property
    def weight(self) -> int:
        """The bytes of memory that it holds."""
        weight = 0
        if self.huge_text:
            weight += len(self.huge_text.encoded)
        if self.opening:
            weight += len(self.opening.start)
        if self.query:
            weight += len(self.query.payload)
        if self.crosscheck:
            weight += len(self.crosscheck.query.payload)
        return weight


class Counter(ABC):
    """Counts prompts for one server."""

    def draft(self, prompts: Sequence[Prompt], caller: Caller) -> list[Draft]:
        """Do all the work on a request's prompts that needs no call."""
        drafts = []
        for prompt in prompts:
            workers.checkpoint()
            if isinstance(prompt, TokenIds):
                drafts.append(Draft(prompt.length))
            else:
                drafts.append(self._draft_prompt(prompt, caller))
        return drafts

    async def finish(self, drafts: list[Draft], caller: Caller) -> Count:
        """Make the calls that the drafts need, and give the request's count."""
        for index, draft in enumerate(drafts):
            if draft.opening and (bound := await self._bound(draft.opening, caller)):
                return Count.lower_bound(bound, index)
        return await self._finish_drafts(drafts, caller)

    async def count(self, prompts: Sequence[Prompt], caller: Caller) -> Count:
        """Count a few small prompts of the proxy's own."""
        return await self.finish(self.draft(prompts, caller), caller)

    def encoder(self, caller: Caller) -> Encode:
        """Give a function that turns plain texts into token ids."""
        return partial(self._encode, caller)

    def counts_locally(self, caller: Caller) -> bool:
        """Whether a plain text is counted in this process, with no call."""
        return True

    @abstractmethod
    def count_of_encoded(self, lengths: Sequence[int], total: int, caller: Caller) -> Count:
        """Make a Count of lengths that were found with `encoder`."""

    @abstractmethod
    async def show(self, chat: Chat, caller: Caller) -> str:
        """Render a skeleton's chat, as text or as joined tokens."""

    @property
    @abstractmethod
    def disagreement(self) -> str | None:
        """Why the local tokenizer is out of use, once it is."""

    @abstractmethod
    def give_up_local(self, why: str) -> None:
        """Stop using the local tokenizer, because a request has shown it wrong."""

    @abstractmethod
    def describe(self) -> JsonObject:
        """Give the value of `counting` in /admission/limits."""

    @abstractmethod
    def diagnosis(self) -> Diagnosis:
        """Give `doctor`'s line on the tokenizer."""

    @abstractmethod
    def _draft_prompt(self, prompt: Text | Chat, caller: Caller) -> Draft: ...

    @abstractmethod
    async def _finish_drafts(self, drafts: list[Draft], caller: Caller) -> Count: ...

    @abstractmethod
    async def _encode(self, caller: Caller, texts: Sequence[str]) -> list[list[int]]: ...

    async def _bound(self, opening: Opening, caller: Caller) -> int | None:
        try:
            return await opening.lower_bound(caller.count_limit, self.encoder(caller))
        except TooLongToCount as stopped:
            return stopped.at_least


def draft_locally(local: LocalTokenizer, rendered: Text, caller: Caller) -> Draft:
    """Tokenize a rendered prompt, or keep it for later if it may be huge."""
    caller.expansion_limit.spend(len(rendered.text))
    if not may_be_huge(len(rendered.text), caller.count_limit):
        return Draft(local.length(rendered), is_local=True)
    return Draft(
        is_local=True,
        huge_text=HugeText(utf8(rendered.text), rendered.add_special_tokens),
        opening=Opening.of(rendered.text, caller.count_limit),
    )


async def local_length(local: LocalTokenizer, draft: Draft, caller: Caller) -> int:
    """Give the length of a draft that `draft_locally` made."""
    huge_text = draft.huge_text
    if huge_text is None:
        return draft.length

    def tokenize() -> int:
        text = huge_text.encoded.decode()
        check_can_tokenize(text, caller.count_limit)
        return local.length(Text(text, huge_text.add_special_tokens))

    return await workers.run(len(huge_text.encoded), tokenize)


async def encode_locally(
    local: LocalTokenizer, texts: Sequence[str], caller: Caller
) -> list[list[int]]:
    """Give each text's token ids, with no special tokens."""

    def tokenize() -> list[list[int]]:
        ids = []
        for text in texts:
            workers.checkpoint()
            check_can_tokenize(text, caller.count_limit)
            ids.append(local.ids(Text(text, add_special_tokens=False)))
        return ids

    return await workers.run(sum(map(len, texts)), tokenize)


def describe_local(local: LocalTokenizer, uses: list[str], disagreement: str | None) -> JsonObject:
    """Give the value of `counting.local` in /admission/limits."""
    return {
        "tokenizer": local.name,
        "engine": local.engine,
        "in_use": bool(uses),
        "used_for": uses,
        "disagreement": disagreement,
    }
