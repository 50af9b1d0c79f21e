"""The counter for a server that has no /tokenize. Only a reply's usage can confirm its counts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from admission.core.count import LOOSE, Basis, Count
from admission.core.errors import not_ready, uncountable
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.core.server import Diagnosis
from admission.counting.conversation import Unsupported
from admission.counting.counter import (
    Counter,
    Draft,
    describe_local,
    draft_locally,
    encode_locally,
    local_length,
)
from admission.counting.forms import is_plain
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Chat, Text
from admission.runtime import workers
from admission.runtime.logs import log

# Allowed for each prompt, since nothing has confirmed its count: KServe may double a start token.
_MARGIN = 8


class EstimatingCounter(Counter):
    """Counts every prompt in this process, and marks each count as inexact."""

    def __init__(self, local: LocalTokenizer) -> None:
        self._local = local
        self._disagreement: str | None = None

    def count_of_encoded(self, lengths: Sequence[int], total: int, caller: Caller) -> Count:
        return _with_margin(Count.of(lengths, Basis.ESTIMATE, total))

    async def show(self, chat: Chat, caller: Caller) -> str:
        rendered = await workers.run(caller.size, partial(self._render, chat))
        return rendered.text

    @property
    def disagreement(self) -> str | None:
        return self._disagreement

    def give_up_local(self, why: str) -> None:
        if not self._disagreement:
            self._disagreement = why
            log("warning", "local_tokenizer_off", reason=why)

    def describe(self) -> JsonObject:
        uses = [] if self._disagreement else ["chat", "special_tokens", "text"]
        return {"tokenize": False, "local": describe_local(self._local, uses, self._disagreement)}

    def diagnosis(self) -> Diagnosis:
        text = "no /tokenize can confirm --tokenizer, so counts are inexact"
        return Diagnosis("note", "tokenizer", text)

    def _render(self, prompt: Text | Chat) -> Text:
        if self._disagreement:
            raise not_ready(f"--tokenizer does not match: {self._disagreement}")
        if isinstance(prompt, Text):
            return prompt
        try:
            return self._local.render(prompt, self._local.styles[0])
        except Unsupported as why:
            raise uncountable("messages", f"there is no /tokenize, and {why}") from None

    def _draft_prompt(self, prompt: Text | Chat, caller: Caller) -> Draft:
        draft = draft_locally(self._local, self._render(prompt), caller)
        draft.is_plain = isinstance(prompt, Text) or is_plain(prompt)
        return draft

    async def _finish_drafts(self, drafts: list[Draft], caller: Caller) -> Count:
        lengths = [await local_length(self._local, draft, caller) for draft in drafts]
        if not any(draft.is_local for draft in drafts):
            return Count.of(lengths, Basis.SERVER)  # they are token ids, which need no tokenizer
        count = _with_margin(Count.of(lengths, Basis.ESTIMATE))
        if all(draft.is_plain for draft in drafts):
            return count
        return count.within(LOOSE)

    async def _encode(self, caller: Caller, texts: Sequence[str]) -> list[list[int]]:
        return await encode_locally(self._local, texts, caller)


def _with_margin(count: Count) -> Count:
    prompts = len(count.prompts)
    least = count.total - _MARGIN * prompts
    most = (count.longest + _MARGIN) * prompts  # a batch may be padded to its longest prompt
    return replace(count, usage_range=range(least, most + 1), margin=_MARGIN)
