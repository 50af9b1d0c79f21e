"""The gate's first step: decode a body's JSON, take what later steps need, and drop the rest.

Parsed, a body can take fourteen times its bytes. So it is parsed once, in one piece of work that
never waits, and only three small things are kept: its fingerprints, its skeletons, and its count as
far as that can be made with no call. The bytes themselves stay, to be forwarded.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from admission.apis import fingerprint
from admission.apis.skeleton import Skeleton, skeletons
from admission.apis.unknown import check_unknown_fields
from admission.backends.routes import Route
from admission.config.policy import Policy
from admission.core.endpoint import Endpoint, PendingCount
from admission.core.errors import Refusal, invalid
from admission.core.job import Caller, ExpansionLimit, Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED
from admission.gate.request import Request

# Counting goes at least this far, unless a cap is lower. It goes further only for a longer model.
_LEAST_COUNT_LIMIT = 32_000
# How far counting goes for an API whose clients need the true size of a prompt that is refused.
_TRUE_SIZE_LIMIT = 250_000
_LONGEST_MODEL_NAME = 4096


@dataclass(frozen=True, slots=True)
class PendingJob:
    """What is kept of a request's job once its body has been dropped."""

    endpoint: Endpoint[Any]
    # Its own list of prompts has been emptied.
    job: Job[Any]
    pending_count: PendingCount
    skeletons: list[Skeleton]

    @property
    def weight(self) -> int:
        """The bytes of memory that they hold."""
        return self.pending_count.weight + sum(skeleton.weight for skeleton in self.skeletons)


@dataclass(frozen=True, slots=True)
class Parsed:
    """A request after parsing. With no refusal and no job, it is forwarded uncounted."""

    route: Route
    request: Request
    model: str | None = None
    # These two are for the ledger.
    fingerprints: tuple[str, ...] = ()
    only_scores: bool = False
    refusal: Refusal | None = None
    pending: PendingJob | None = None


async def parse_request(route: Route, request: Request, policy: Policy) -> Parsed:
    """Parse a request. A fault in it is returned in the result, and is not raised."""
    refusal = route.barrier or await _prepare(route, request)
    parsed = Parsed(route, request, refusal=refusal)
    is_counted = route.endpoint is not None and refusal is None
    if not is_counted and not request.needs_fingerprints:
        return parsed
    try:
        return await request.work_on_body(partial(_parse, parsed, policy))
    except Refusal as overload:
        return replace(parsed, refusal=overload.detached())


async def _prepare(route: Route, request: Request) -> Refusal | None:
    if route.endpoint is None:
        return None
    try:
        await route.endpoint.prepare(replace(request.caller, path=route.path))
    except Refusal as refusal:
        return refusal.detached()
    return None


def _parse(parsed: Parsed, policy: Policy) -> Parsed:
    """The parsed body does not outlive this function."""
    route, request = parsed.route, parsed.request
    body, fault = _parsed_body(route, request)
    parsed = replace(parsed, model=_model_of(body or {}, route))
    if request.needs_fingerprints:
        parsed = replace(
            parsed,
            fingerprints=_fingerprints(body, route, request),
            only_scores=_only_scores(body or {}),
        )
    if route.endpoint is None or parsed.refusal:
        return parsed
    if body is None:
        return replace(parsed, refusal=fault)
    try:
        return replace(parsed, pending=_read_prompts(route.endpoint, body, parsed, policy))
    except Refusal as refusal:
        return replace(parsed, refusal=refusal.detached())


def _parsed_body(route: Route, request: Request) -> tuple[JsonObject | None, Refusal | None]:
    """Give the parsed body, or else the reason that there is none."""
    try:
        return route.parse(request.body, request.content_type), None
    except Refusal as refusal:
        return None, refusal.detached()


def _fingerprints(body: JsonObject | None, route: Route, request: Request) -> tuple[str, ...]:
    of_prompts = fingerprint.fingerprints(body, route.api.text_fields) if body else []
    return tuple(of_prompts) or (fingerprint.of_bytes(request.body),)


def _model_of(body: JsonObject, route: Route) -> str | None:
    model = body.get("model")
    if model and isinstance(model, str):
        return model[:_LONGEST_MODEL_NAME]
    is_the_only_one = len(route.server.models) == 1
    return next(iter(route.server.models)) if is_the_only_one else None


def _only_scores(body: JsonObject) -> bool:
    """Whether a request asks how likely some tokens are, as a harness does for each choice."""
    limit = body.get("max_tokens", body.get("max_completion_tokens"))
    odds = body.get("logprobs"), body.get("prompt_logprobs")
    return limit in (0, 1) and any(asked is not None and asked is not False for asked in odds)


def _read_prompts(
    endpoint: Endpoint[Any], body: JsonObject, parsed: Parsed, policy: Policy
) -> PendingJob | None:
    """It gives None for a request that runs no prompt, such as one that only loads a model."""
    its_skeletons = []
    if endpoint.needs_skeletons:
        expansion_limit = ExpansionLimit(len(parsed.request.body))
        its_skeletons = list(skeletons(body, endpoint.api.text_fields, expansion_limit))
    job = endpoint.read(body)
    if endpoint.api.is_conversation:
        check_unknown_fields(body)
    if not job.prompts:
        return None
    if not isinstance(job.model, str | None) or len(job.model or "") > _LONGEST_MODEL_NAME:
        raise invalid("`model` must be the name of a model.", "model")
    pending_count = endpoint.count(job, _caller_for_count(parsed, job.model, policy))
    return PendingJob(endpoint, job.with_prompts(()), pending_count, its_skeletons)


def _caller_for_count(parsed: Parsed, model: str | None, policy: Policy) -> Caller:
    """Tell the counter whose prompts these are, and how far it need count."""
    route, request = parsed.route, parsed.request
    cap, total_cap = policy.caps(request.cap)
    count_limit = min(cap, max(route.server.longest_model_len, _LEAST_COUNT_LIMIT))
    total_count_limit = total_cap
    if request.caller.needs_true_size:
        count_limit = total_count_limit = UNLIMITED
    elif route.api.needs_true_size:
        count_limit = max(count_limit, _TRUE_SIZE_LIMIT)
    return replace(
        request.caller,
        path=route.path,
        model=model,
        is_client=True,
        size=len(request.body),
        expansion_limit=ExpansionLimit(len(request.body)),
        cap=cap,
        least_limit=min(cap, policy.least_length),
        count_limit=count_limit,
        total_count_limit=total_count_limit,
    )
