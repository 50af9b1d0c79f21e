"""Embed many texts in a few calls, since each call costs Ollama more than a short text does.

With cutting switched off, Ollama rejects a batch that holds a text which is too long. So an answer
proves that all fit, though it gives only their total.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from admission.backends.ollama.native import Native
from admission.backends.ollama.runner import Runner
from admission.core.count import Basis, Count
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.counting.batches import MOST_COUNTED_SINGLY, most_tokens_in
from admission.counting.calls import map_bounded

# The vectors for this many stay within the limit on the reply to a call.
_TEXTS_IN_A_CALL = 128


class Batch(NamedTuple):
    # An encoded list.
    texts: bytes
    sizes: list[int]


def batches_of(prompts: Sequence[Native], caller: Caller) -> list[Batch]:
    """Group a request's texts. There are no groups if each text must have its own count."""
    if len(prompts) <= MOST_COUNTED_SINGLY or not prompts[0].embeds or caller.needs_true_size:
        return []
    texts = [prompt.request["input"][0] for prompt in prompts]
    sizes = [most_tokens_in(text) for text in texts]
    if max(sizes) > caller.least_limit:
        return []  # Ollama cannot check the proxy's own limits
    groups = [slice(at, at + _TEXTS_IN_A_CALL) for at in range(0, len(texts), _TEXTS_IN_A_CALL)]
    return [Batch(encode(texts[group]), sizes[group]) for group in groups]


async def run_batches(runner: Runner, batches: Sequence[Batch]) -> list[JsonObject]:
    """Give a reply for each text, or none at all if some text was rejected."""
    results = await map_bounded(partial(_run_batch, runner), batches)
    if not all(results):
        return []
    return [reply for replies in results for reply in replies]


async def _run_batch(runner: Runner, batch: Batch) -> list[JsonObject]:
    return await runner.embed_together(batch.texts, batch.sizes) or []


def as_estimate(count: Count, longest_input: int) -> Count:
    """Mark a count whose total is exact, but whose prompts are only shares of that."""
    prompts = tuple(min(share, longest_input) for share in count.prompts)
    return replace(count, prompts=prompts, basis=Basis.ESTIMATE)
