"""Count a decision as the shim will bill it: the shared head once, plus each question's tail."""

import sys
from functools import partial

from admission import workers
from admission.backends.base import Tally
from admission.backends.shim.rendering import Decision, Shim
from admission.backends.shim.trim import check_not_cut
from admission.backends.tokenizing import Tokenizing
from admission.counting.bound import lower_bound
from admission.counting.counter import PromptCounter
from admission.counting.prefix import count_fan
from admission.counting.prompts import Caller
from admission.counting.remote import TooLongToCount
from admission.errors import Refusal, invalid, not_ready, uncountable
from admission.jsonbody import footprint
from admission.policy.limits import Count, Limits, Window

# Copying text is about this much cheaper than parsing or tokenizing it.
_COPY_DISCOUNT = 256
# While it is counted, a decision is held as read, as rendered, and as sent to be tokenized.
_COPIES = 3


class DecisionTally(Tally):
    def __init__(self, engine: Tokenizing, shim: Shim, decision: Decision, caller: Caller) -> None:
        self._engine = engine
        self._shim = shim
        self._decision = decision
        self._caller = caller
        texts = decision.record, *decision.inline_images
        self.weight = _COPIES * (sum(map(sys.getsizeof, texts)) + footprint(decision.questions))

    async def finish(self) -> tuple[Count, Window]:
        shim, caller = self._shim, self._caller
        try:
            count = await count_decision(self._decision, shim, self._engine.counter, caller)
        except TooLongToCount as stopped:
            count = Count.lower_bound(stopped.at_least)
        except Refusal as refusal:
            raise _in_the_shims_terms(refusal, shim) from None
        return count, self._engine.window(caller.model)

    async def check_uncut(self, count: Count, limits: Limits) -> None:
        # This goes ahead of the model's length: a client that shortened to that would be refused
        # again.
        if not count.at_least and count.longest <= limits.cap:
            encode = self._engine.counter.encoder(self._caller)
            await check_not_cut(self._decision, count, self._shim, encode)


def _in_the_shims_terms(refusal: Refusal, shim: Shim) -> Refusal:
    """Restate an error of vLLM's. The model name was the shim's choice, not the client's."""
    if refusal.server_body is None:
        return refusal
    if refusal.server_status == 404:
        return not_ready(f"vLLM does not serve {shim.health.model!r}, the model the shim asks for")
    return invalid(refusal.message)


async def count_decision(
    decision: Decision, shim: Shim, counter: PromptCounter, caller: Caller
) -> Count:
    encode, cap, total_cap = counter.encoder(caller), caller.reach, caller.total_reach
    # Before rendering, which copies the record once for every question.
    if bound := await lower_bound(decision.record, cap, encode):
        return Count.lower_bound(bound)
    effort = len(decision.questions) * (len(decision.record) // _COPY_DISCOUNT + 100)
    fan = await workers.run(effort, partial(shim.prompts, decision))
    if bound := await lower_bound(fan.longest(), cap, encode):
        return Count.lower_bound(bound)
    # Joining can add a token at each seam.
    seams = len(fan.tails)
    if bound := await lower_bound("".join(fan.tails), max(cap, total_cap) + seams, encode):
        (first,) = await encode([fan.head + fan.tails[0]])
        return Count((len(first),), max(bound - seams, len(first)), exact=False)
    lengths, shared = await count_fan(fan, encode)

    image_tokens = 0
    if decision.inline_images:
        if not counter.remote:
            raise uncountable("images", "the server has no /tokenize")
        expanded = len(await counter.remote.ids(shim.first_image_prompt(decision), caller))
        image_tokens = expanded - lengths[0]
    if shim.health.images:
        image_tokens += decision.linked_images * shim.health.images.token_bound

    total = sum(lengths) - shared * (len(lengths) - 1) + image_tokens
    prompts = tuple(length + image_tokens for length in lengths)
    return counter.text_count(prompts, total, caller, exact=not decision.linked_images)
