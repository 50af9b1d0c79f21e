"""What a shim's answer reveals about how much of the request it read."""

from admission.backends.probe import Site
from admission.backends.shim.rendering import Shim
from admission.backends.shim.trim import context_limit, record_limit
from admission.core.audit import Over, audit
from admission.core.count import Count
from admission.core.errors import Code, Refusal, count_mismatch, overflow
from admission.core.jsonbody import JsonObject, object_or_empty


def billed_tokens(reply: JsonObject) -> int | None:
    return _usage(reply, "input_tokens")


def vet(site: Site, shim: Shim, count: Count, payload: bytes) -> None:
    if not (answer := object_or_empty(payload)):
        raise Refusal(Code.UPSTREAM_UNREACHABLE, "the shim answered 200 with no JSON object")
    if _reports_cut(answer, count):
        raise _cut_refusal(shim, count)
    # Some releases bill a cut record in full, so any difference at all is suspect.
    billed, withholds = billed_tokens(answer), site.settings.on_count_mismatch == "withhold"
    if billed and withholds and isinstance(audit(count, billed), Over):
        raise count_mismatch(count.total, billed)


def _reports_cut(reply: JsonObject, count: Count) -> bool:
    effort = reply.get("effort_used")
    if isinstance(effort, dict) and effort.get("state_selection"):
        return True
    # /v1/decisions drops that note, and a cut record is billed whole. What was read still tells.
    billed, read = billed_tokens(reply), _usage(reply, "processed_input_tokens")
    if billed is None or read is None:
        return False
    # One-way attention reads the shared head once, and two-way attention every prompt whole.
    return read < billed or (count.exact and billed == count.total < read < sum(count.prompts))


def _cut_refusal(shim: Shim, count: Count) -> Refusal:
    known = [limit for limit in (record_limit(shim), context_limit(shim)) if limit is not None]
    detail = (
        "the shim cut it sooner than expected (see --shim-context-slack); its answer is withheld"
    )
    return overflow(min(known, default=count.longest), 0, detail, "input")


def _usage(reply: JsonObject, name: str) -> int | None:
    usage = reply.get("usage")
    tokens = usage.get(name) if isinstance(usage, dict) else None
    return tokens if isinstance(tokens, int) else None
