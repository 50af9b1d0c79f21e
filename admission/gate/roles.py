"""--developer-as-system: send `developer` messages as `system`, where only that gets them read."""

from dataclasses import replace
from functools import partial
from typing import Any

from admission.config.policy import Policy
from admission.core.endpoint import Endpoint
from admission.core.errors import Refusal
from admission.core.jsonbody import encode
from admission.core.unread import Place, places
from admission.gate.parsing import Parsed, parse_request
from admission.gate.request import Request
from admission.gate.unread import find_unread

# Its name in X-Admission-Rewrote.
DEVELOPER_AS_SYSTEM = "developer-as-system"


async def with_developer_as_system(parsed: Parsed, policy: Policy) -> Parsed | None:
    """Give the request with its roles changed, or None if it is to stay as it is.

    This is settled before the count is finished, since on Ollama a count runs the model.
    """
    is_asked_for = policy.settings.developer_as_system and not policy.settings.shadow
    if not is_asked_for or parsed.pending is None:
        return None
    request = parsed.request
    try:
        with request.holding(parsed.pending.weight):
            if not await _goes_unread(Place.DEVELOPER, parsed):
                return None
            body = await request.work_on_body(partial(_as_system, parsed.pending.endpoint, request))
            changed_request = replace(request, body=body, needs_fingerprints=False)
            changed = await parse_request(parsed.route, changed_request, policy)
            if await _goes_unread(Place.SYSTEM, changed):
                return None
            return changed
    except Refusal:
        return None  # the request as it came will meet the same fault, and be refused for it


async def _goes_unread(place: Place, parsed: Parsed) -> bool:
    # The model's template is not known yet, so this may go by an old one until the facts expire.
    # That is safe, since the gate looks again afterwards.
    pending = parsed.pending
    if pending is None or not any(place in skeleton.places for skeleton in pending.skeletons):
        return False
    return place in places(await find_unread(pending, parsed.request.caller))


def _as_system(endpoint: Endpoint[Any], request: Request) -> bytes:
    body = endpoint.parse(request.body, request.content_type)
    for field in "messages", "input":
        messages = body.get(field)
        if not isinstance(messages, list):
            continue
        for message in messages:
            if isinstance(message, dict) and message.get("role") == "developer":
                message["role"] = "system"
    return encode(body)
