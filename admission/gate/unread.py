"""Find which of a request's texts never reach its prompt, by having its skeletons rendered."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from admission.apis.skeleton import Skeleton
from admission.core.endpoint import Endpoint
from admission.core.errors import Refusal, uncountable
from admission.core.job import Caller, Job
from admission.core.unread import Unread
from admission.counting.calls import TooLongToCount
from admission.gate.parsing import PendingJob
from admission.runtime import workers


async def find_unread(
    pending: PendingJob, caller: Caller, template: Hashable = None
) -> list[Unread]:
    """List the unread texts. `template` changes when the model's template may have."""
    endpoint = pending.endpoint
    unread = []
    for skeleton in pending.skeletons:
        if skeleton.marker_count == 0:
            continue
        key = endpoint.api.name, template, skeleton.digest
        ask = partial(_missing_markers, endpoint, skeleton, caller)
        missing = await endpoint.identity.skeletons.learn(key, ask)
        unread += skeleton.unread(missing)
    return unread


async def _missing_markers(
    endpoint: Endpoint[Any], skeleton: Skeleton, caller: Caller
) -> frozenset[int]:
    def read() -> Job[Any]:
        return endpoint.read(endpoint.parse(skeleton.payload, "application/json"))

    size = len(skeleton.payload)
    try:
        job = await workers.run(size, read)
        caller = replace(caller, model=job.model, size=size, is_client=True)
        rendered = await endpoint.show(job, caller)
    except TooLongToCount as failure:
        raise _not_rendered(endpoint, failure) from None
    except Refusal as failure:
        if failure.blames_client:
            raise _not_rendered(endpoint, failure) from None
        raise
    return await workers.run(size, partial(skeleton.missing_from, rendered))


def _not_rendered(endpoint: Endpoint[Any], failure: Exception) -> Refusal:
    why = f"the server does not render a shortened copy, so what it reads is unknown ({failure})"
    return uncountable(endpoint.api.text_fields[0], why)
