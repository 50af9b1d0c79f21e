"""Decide which prompts the local tokenizer may count in the server's stead.

This applies on vLLM, with --tokenizer. The server is the authority. A count in this process is many
times quicker, but it is right only if the tokenizer, the chat template and the server's preparation
of a chat all match. None of that is listed here. It is measured:

1. Text. A few awkward texts are tokenized both ways when the server is found. If any ids differ,
   the local tokenizer is given up for that server. If only the special tokens around a text
   differ, the server counts the texts that get those. The comparison is repeated whenever the
   server's facts expire.
2. Chats. Chats with the same structure have the same *form* (see forms.py). The first of each form
   gets a *crosscheck*: it is counted both ways, with its long texts shortened so that this costs
   little. It is rendered here in each *style*, or way in which vLLM may prepare a chat. If one
   style agrees, chats of that form are counted in it until the fact expires. If none does, the
   server counts them. It counts that first chat too, unless the style that agreed was the first.
3. Replies. If a reply's usage differs from a local count, and the server's own count differs too,
   the auditor calls `give_up`. That lasts as long as the same models are served.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from admission.core.errors import Refusal
from admission.core.facts import Facts
from admission.core.job import Caller
from admission.counting.calls import TooLongToCount
from admission.counting.conversation import Style, Unsupported
from admission.counting.forms import form_of, shortened
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import TOKENIZE, Chat, Text
from admission.counting.remote import Query, RemoteTokenizer
from admission.counting.samples import TEXTS

_UNTRIED = object()


@dataclass(frozen=True, slots=True)
class Crosscheck:
    """The local half of a comparison, and the call that makes the server's half."""

    form: int
    query: Query
    # What each style gave: a hash of the ids, or their number where the server gives only that.
    results: Mapping[Style, int]


@dataclass(frozen=True, slots=True)
class LocalRendering:
    """A prompt as this process renders it. If it has a crosscheck, that must confirm it first."""

    text: Text
    style: Style | None = None
    crosscheck: Crosscheck | None = None


class Trust:
    """The trust in one local tokenizer, in front of one server."""

    def __init__(self, local: LocalTokenizer, remote: RemoteTokenizer, facts: Facts) -> None:
        self.local = local
        self._remote = remote
        self._facts = facts
        self._agrees_on_text = False
        self._agrees_on_special_tokens = False
        # The style that agreed last comes first, since one template has one style.
        self._styles = list(local.styles)
        # Why the local tokenizer is out of use, once it is.
        self.disagreement: str | None = None

    @property
    def counts_text(self) -> bool:
        return self._agrees_on_text and not self.disagreement

    @property
    def has_failed_a_crosscheck(self) -> bool:
        return bool(self._facts.get("a crosscheck failed"))

    def uses(self) -> list[str]:
        """Name what is being counted locally, for /admission/limits."""
        if not self.counts_text:
            return []
        uses = ["text"]
        if self._agrees_on_special_tokens:
            uses.append("special_tokens")
        uses += [
            api for api in ("chat", "messages") if self._facts.get(("a crosscheck passed", api))
        ]
        return sorted(uses)

    def give_up(self, why: str) -> None:
        self.disagreement = self.disagreement or why

    async def compare_texts(self, model: str | None) -> None:
        """Tokenize the sample texts both ways, with and without the special tokens."""
        if self.disagreement:
            return
        caller = Caller(model)
        texts = [Text(text, add_special_tokens=False) for text in TEXTS]
        agree = await self._agree(texts, caller)
        if agree is False:
            self.give_up("its token ids differ from /tokenize's")
        self._agrees_on_text = bool(agree)
        with_special_tokens = [Text(TEXTS[0], add_special_tokens=True)]
        self._agrees_on_special_tokens = bool(await self._agree(with_special_tokens, caller))

    def render(self, prompt: Text | Chat, caller: Caller) -> LocalRendering | None:
        """Render a prompt in this process. It gives None if the server must count the prompt."""
        if not self.counts_text:
            return None
        if isinstance(prompt, Chat):
            return self._render_chat(prompt, caller)
        if prompt.add_special_tokens and not self._agrees_on_special_tokens:
            return None
        return LocalRendering(prompt)

    async def confirms(self, crosscheck: Crosscheck, style: Style | None, caller: Caller) -> bool:
        """Finish a crosscheck, and say whether a rendering in that style may be used."""
        try:
            ask = partial(self._agreeing_style, crosscheck, caller)
            return await self._facts.learn(("form", crosscheck.form), ask) == style
        except TooLongToCount:
            return False
        except Refusal as refusal:
            if refusal.blames_client:
                return False  # the server's own count will give the client the reason
            raise

    def _render_chat(self, chat: Chat, caller: Caller) -> LocalRendering | None:
        form = form_of(chat)
        style = self._facts.get(("form", form), _UNTRIED)
        crosscheck = None
        if style is _UNTRIED:
            crosscheck = self._begin_crosscheck(chat, form, caller)
            style = next(iter(crosscheck.results), None)
        if style is None:
            return None
        try:
            return LocalRendering(self.local.render(chat, style), style, crosscheck)
        except Unsupported:
            return None

    def _begin_crosscheck(self, chat: Chat, form: int, caller: Caller) -> Crosscheck:
        sample = shortened(chat)
        results = {}
        for style in self._styles:
            try:
                ids = self.local.ids(self.local.render(sample, style))
            except Unsupported:
                continue
            results[style] = hash(tuple(ids)) if chat.route == TOKENIZE else len(ids)
        return Crosscheck(form, self._remote.query(sample, caller), results)

    async def _agreeing_style(self, crosscheck: Crosscheck, caller: Caller) -> Style | None:
        if crosscheck.query.route == TOKENIZE:
            api = "chat"
            servers_result = hash(tuple(await self._remote.ids_of(crosscheck.query, caller)))
        else:
            api = "messages"
            servers_result = await self._remote.length(crosscheck.query, caller)
        for style, result in crosscheck.results.items():
            if result == servers_result:
                self._styles = [style, *(other for other in self._styles if other != style)]
                self._facts.put(("a crosscheck passed", api), True)
                return style
        self._facts.put("a crosscheck failed", True)
        return None

    async def _agree(self, texts: list[Text], caller: Caller) -> bool | None:
        """Whether both give the same ids. It is None if the server would not give its own."""
        try:
            servers_ids = await self._remote.ids_of_each(texts, caller)
        except TooLongToCount:
            return None
        except Refusal as refusal:
            if refusal.blames_client:
                return None
            raise
        return servers_ids == [self.local.ids(text) for text in texts]
