"""Count a job's prompts with a Counter, against the context length of its model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from admission.apis.reading import in_the_form_of
from admission.apis.skeleton import with_media_as_text, without_media
from admission.core.endpoint import Measurement, PendingCount
from admission.core.job import Caller
from admission.core.limits import InputLimit, Window
from admission.counting.counter import Counter, Draft
from admission.counting.prompts import Chat, Prompt, Text

# Gives the window of a model, by its name.
WindowOf = Callable[[str | None], Window]


@dataclass(frozen=True)
class Tokenizing:
    """What an endpoint needs in order to count and to show prompts with a tokenizer."""

    counter: Counter
    window_of: WindowOf
    # The models whose weights are not those that the local tokenizer was tested against.
    untested_models: frozenset[str] = frozenset()
    # Whether the server renders a chat for /tokenize as it does to run it.
    shows_prompts: bool = True
    # The server takes an image or a sound for an empty text, as gpt-oss's renderer does.
    ignores_media: bool = False

    def count(self, prompts: Sequence[Prompt], caller: Caller) -> PendingCount:
        """Begin to count some prompts."""
        caller = self._for_its_model(caller)
        drafts = self.counter.draft(prompts, caller)
        weight = sum(draft.weight for draft in drafts)
        return PendingCount(weight, partial(self._finish, drafts, caller))

    def counts_locally(self, caller: Caller) -> bool:
        return self.counter.counts_locally(self._for_its_model(caller))

    async def show(self, prompts: Sequence[Prompt], caller: Caller) -> str:
        """Give the prompts as the model would see them."""
        if not self.shows_prompts:
            return repr(prompts)  # this still finds the texts that the count leaves out
        caller = self._for_its_model(caller)
        renderings = []
        for prompt in prompts:
            if isinstance(prompt, Text):
                renderings.append(prompt.text)
            elif isinstance(prompt, Chat):
                renderings.append(await self.counter.show(self._as_plain_chat(prompt), caller))
        return " ".join(renderings)

    def _as_plain_chat(self, chat: Chat) -> Chat:
        """Restate a skeleton for /tokenize, since no route that is always on renders Messages."""
        with in_the_form_of("Messages", "messages"):
            request = chat.for_tokenize().request
        replaced = without_media if self.ignores_media else with_media_as_text
        return Chat(request | {"messages": replaced(request["messages"])})

    def _for_its_model(self, caller: Caller) -> Caller:
        if caller.model in self.untested_models:
            return replace(caller, may_count_locally=False)
        return caller

    async def _finish(self, drafts: list[Draft], caller: Caller) -> Measurement:
        count = await self.counter.finish(drafts, caller)
        why_stopped = None
        if count.is_lower_bound:
            why_stopped = (
                f"/tokenize stops at {count.longest - 1} tokens; raise the server's "
                "--max-tokenize-tokens, or start the proxy with --tokenizer"
            )
        return Measurement(count, self.window_of(caller.model), why_stopped=why_stopped)


def windows(
    model_lens: Mapping[str, int | None],
    unlisted_len: int,
    *,
    input_limit: InputLimit | None = None,
    cuts_for_output: bool = False,
) -> WindowOf:
    """Make the windows of a server whose models differ only in their context length."""

    def window_of(model: str | None) -> Window:
        model_len = model_lens.get(model or "") or unlisted_len
        return Window(model_len, input_limit, cuts_for_output=cuts_for_output)

    return window_of
