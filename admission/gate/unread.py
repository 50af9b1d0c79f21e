"""Find which of a request's texts never reach its prompt, by having its skeleton rendered."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from admission.apis.skeleton import Skeleton
from admission.core.errors import Refusal, uncountable
from admission.core.facts import taught
from admission.core.job import Caller
from admission.core.server import Endpoint
from admission.core.unread import Unread
from admission.counting.calls import TooLongToCount
from admission.runtime import workers

Prompt = TypeVar("Prompt")


async def find_unread(
    endpoint: Endpoint[Prompt], skeletons: Sequence[Skeleton], caller: Caller, template: Hashable
) -> list[Unread]:
    """`template` changes when the model's template may have, while the server stays the same."""
    found = []
    for skeleton in (one for one in skeletons if one.marker_count):
        shape = endpoint.api.name, template, skeleton.digest
        ask = partial(_render, endpoint, skeleton, caller)
        found += skeleton.unread(await endpoint.identity.shapes.learn(shape, ask))
    return found


async def _render(endpoint: Endpoint[Prompt], skeleton: Skeleton, caller: Caller) -> frozenset[int]:
    assert endpoint.show
    size = len(skeleton.payload)
    read = partial(workers.run, size, lambda: endpoint.read(endpoint.parse(skeleton.payload, "")))
    try:
        job = await taught(read, caller)
        rendered = await endpoint.show(job, replace(caller, model=job.model, size=size))
    except (Refusal, TooLongToCount) as failure:
        if isinstance(failure, Refusal) and not failure.blames_client:
            raise
        why = (
            f"the server does not render an outline of it, so what it reads is unknown ({failure})"
        )
        raise uncountable(endpoint.api.content[0], why) from None
    return await workers.run(size, partial(skeleton.missing_from, rendered))
