"""One tiny real decision, to prove that the shim bills what the proxy counts.

/health does not report the system prompt or the labels, so only this shows a config that differs.
"""

import json

from admission.backends.client import Client
from admission.backends.shim.billing import count_decision
from admission.backends.shim.rendering import Shim
from admission.backends.shim.reply import billed_tokens
from admission.backends.vllm.counter import PromptCounter
from admission.core.errors import Refusal, not_ready
from admission.core.job import Caller

# The decision may queue behind other clients' work on the GPU.
_PATIENCE_SECONDS = 60
REQUEST = {
    "state": {"lamp": "lit", "café": [1, 2]},
    "questions": {
        "lit": {"type": "noul", "instructions": "Is the lamp lit?"},
        "pick": {"type": "choice", "criteria": {"one": "the first", "two": None}},
    },
}


async def probe_billing(
    client: Client, upstream: str, shim: Shim, counter: PromptCounter, must_match: bool
) -> None:
    caller = Caller(shim.health.model)
    try:
        count = await count_decision(shim.decision(REQUEST), shim, counter, caller)
    except Refusal as refusal:
        if refusal.is_delay:
            raise
        raise not_ready(f"cannot count a test decision: {refusal.message}") from None
    payload = json.dumps(REQUEST).encode()
    answer = await client.insist(upstream, "/v1/systemone", payload, timeout=_PATIENCE_SECONDS)
    if answer.status != 200 or not answer.body:
        detail = str(answer.body.get("detail", "no JSON"))[:300]
        raise not_ready(f"the shim answered {answer.status} to a test decision: {detail}")
    billed = billed_tokens(answer.body)
    if must_match and billed not in (None, count.total):
        raise not_ready(
            f"the shim billed {billed} tokens for a test decision counted at {count.total}; "
            "point --shim and --shim-config at the files it runs with, or, for a release that "
            "bills in another way, pass --on-count-mismatch warn"
        )
