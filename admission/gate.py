"""Parse, count, judge: a body goes in and a verdict comes out. The server and `check` share it."""

import asyncio
import json
import re
from dataclasses import dataclass, replace
from functools import partial

from admission.counting.counter import Counter
from admission.counting.prompts import Caller
from admission.counting.remote import TooLongToCount
from admission.dialects.job import Job
from admission.dialects.routes import OPENAI_DECISIONS, DecisionRoute, VllmRoute
from admission.errors import Code, Refusal, invalid, not_ready
from admission.jsonbody import JsonObject, parse_object
from admission.policy.fields import check_fields
from admission.policy.inputs import check_length, check_total, check_truncation
from admission.policy.limits import Count, Limits
from admission.policy.output import OutputLimit, decide_output
from admission.vendor.billing import count_decision
from admission.vendor.shim import Shim
from admission.vendor.trim import check_not_cut

# Parsing less than this takes about a millisecond.
_INLINE_PARSE_BYTES = 256 * 1024
# A cap set far above the model length must not make the proxy tokenize that far.
_ALWAYS_COUNTED = 32_000


@dataclass(slots=True)
class Verdict:
    """Filled in as judging goes on, so that a refusal keeps the count that led to it."""

    count: Count | None = None
    refusal: Refusal | None = None
    output: OutputLimit | None = None
    # The body to forward, if not the one received.
    rewritten: bytes | None = None

    def summary(self) -> JsonObject:
        count, refusal = self.count, self.refusal
        return {
            "admit": refusal is None,
            "prompt_tokens": count.longest if count else None,
            "total_tokens": count.total if count else None,
            "max_tokens": self.output.tokens if self.output else None,
            "exact": count.exact if count else None,
            "code": refusal.code if refusal else None,
            "limit": refusal.limit if refusal else None,
            "over": (refusal.excess.tokens or None) if refusal and refusal.excess else None,
            "message": refusal.message if refusal else None,
        }


@dataclass(frozen=True)
class Gate:
    configured_limits: Limits
    counter: Counter
    shim: Shim | None = None
    allowed_processors: re.Pattern[str] | None = None
    # KServe's Hugging Face backend ignores max_completion_tokens.
    reads_only_max_tokens: bool = False

    @property
    def limits(self) -> Limits:
        limits, remote = self.configured_limits, self.counter.remote
        if remote and remote.model_len and remote.model_len < limits.model_len:
            return replace(limits, model_len=remote.model_len)
        return limits

    async def judge(
        self, route: VllmRoute | DecisionRoute, raw: bytes, content_type: str, caller: Caller
    ) -> Verdict:
        verdict = Verdict()
        try:
            try:
                if isinstance(route, DecisionRoute):
                    await self._judge_decision(verdict, route, raw, content_type, caller)
                else:
                    await self._judge_job(verdict, route, raw, caller)
            except TooLongToCount as stopped:
                verdict.count = Count.lower_bound(stopped.at_least)
                check_length(verdict.count, self.limits, generates=False, param=None)
        except Refusal as refusal:
            verdict.refusal = refusal.detached()
        return verdict

    async def _judge_job(
        self, verdict: Verdict, route: VllmRoute, raw: bytes, caller: Caller
    ) -> None:
        read = partial(self._read, route, raw)
        body, job = await asyncio.to_thread(read) if len(raw) > _INLINE_PARSE_BYTES else read()
        caller = Caller(body.get("model"), caller.headers, caller.brings_key)
        count = await self.counter.count(job.prompts, caller, len(raw), self._counting_cap)
        if not job.exact:
            count = replace(count, exact=False, source="estimate")
        verdict.count = count

        limits, ask = self.limits, job.output
        check_length(count, limits, generates=ask is not None, param=job.param)
        output = decide_output(ask, count, limits) if ask else None
        if job.truncation:
            asked = (ask.tokens or ask.unset_means or 0) if ask else 0
            check_truncation(job.truncation, count, limits, output.tokens if output else asked)
        verdict.output = output = output or self._copy_for_kserve(body, job)
        if output:
            body.update(dict.fromkeys(job.output_fields, output.tokens))
            verdict.rewritten = json.dumps(body, separators=(",", ":")).encode()

    def _read(self, route: VllmRoute, raw: bytes) -> tuple[JsonObject, Job]:
        body = parse_object(raw)
        check_fields(body, self.allowed_processors)
        return body, route.read(body)

    def _copy_for_kserve(self, body: JsonObject, job: Job) -> OutputLimit | None:
        ask = job.output
        if not (self.reads_only_max_tokens and ask and ask.param == "max_completion_tokens"):
            return None
        differs = body.get("max_tokens") != ask.tokens
        return OutputLimit(ask.tokens, "copied") if ask.tokens and differs else None

    async def _judge_decision(
        self, verdict: Verdict, route: DecisionRoute, raw: bytes, content_type: str, caller: Caller
    ) -> None:
        shim = self.shim
        assert shim, "the monitor hands out a gate for decisions only with a shim"
        if route is OPENAI_DECISIONS and not shim.file.has("openai_request"):
            raise Refusal(Code.NOT_FOUND, "This release of the shim has no /v1/decisions.")
        read = partial(route.read, raw, content_type, shim)
        decision = await asyncio.to_thread(read) if len(raw) > _INLINE_PARSE_BYTES else read()
        caller = Caller(shim.health.model, caller.headers)
        caps = self._counting_cap, self.limits.total_cap
        try:
            count = await count_decision(decision, shim, self.counter, caller, *caps)
        except Refusal as refusal:
            raise _in_the_shims_terms(refusal, shim) from None
        verdict.count = count
        if not count.at_least and count.longest <= self.limits.cap:
            # First, since a client that shortens to the model's length would be refused again.
            await check_not_cut(decision, count, shim, self.counter.encoder(caller))
        check_length(count, self.limits, generates=True, param="input")
        check_total(count, self.limits, "questions")

    @property
    def _counting_cap(self) -> int:
        limits = self.configured_limits
        return min(limits.cap, max(limits.model_len, _ALWAYS_COUNTED))


def _in_the_shims_terms(refusal: Refusal, shim: Shim) -> Refusal:
    """Restate an error of vLLM's. The model name was the shim's choice, not the client's."""
    if refusal.server_body is None:
        return refusal
    if refusal.server_status == 404:
        return not_ready(f"vLLM does not serve {shim.health.model!r}, the model the shim asks for")
    return invalid(refusal.message)
