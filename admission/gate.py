"""Parse, count, judge: a request goes in and a verdict comes out. Every command shares it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from admission import workers
from admission.backends.base import Closed, Lesson, Site, Tally
from admission.backends.routes import Route, Router
from admission.backends.watch import Watch
from admission.client import Client
from admission.config.rules import Rules
from admission.config.settings import Cap, Settings
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Caller
from admission.errors import Refusal, invalid, not_guarded, not_ready, uncountable
from admission.jsonbody import JsonObject, encode, parsing_charge
from admission.ledger import fingerprint
from admission.model import Admit, Job, Refuse, Verdict
from admission.policy.fields import check_fields
from admission.policy.inputs import check_length, check_total, check_truncation
from admission.policy.limits import UNLIMITED, Count, Limits
from admission.policy.output import OutputAsk, OutputLimit, decide_output, write_limit

# A cap set far above the model length must not make the proxy tokenize that far.
_ALWAYS_COUNTED = 32_000
# How far counting goes for an API whose clients need the true size of a prompt that is refused.
_TRUE_SIZE_REACH = 250_000
_LONGEST_MODEL_NAME = 4096
_NO_COUNT = Count.none()


def _hold_nothing(size: int) -> None:
    pass


@dataclass(slots=True)
class Request:
    """A body, and what the gate must know of who sent it."""

    body: bytes
    content_type: str = "application/json"
    # What the server is shown when it is asked for a count.
    headers: Mapping[str, str] = field(default_factory=dict)
    # The server's key is the client's to send, so a 401 is the client's to see.
    brings_key: bool = False
    # This client's own cap, if it has one.
    cap: Cap | None = None
    # Is told of the memory that judging takes up, and with a negative size, gives back.
    hold: Callable[[int], None] = _hold_nothing
    # Count to the end, however long the prompt is.
    true_size: bool = False
    may_count_locally: bool = True
    # If it is a list, the gate adds a fingerprint of each prompt, whatever the verdict.
    fingerprints: list[str] | None = None


class Gate:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.configure(site.settings)
        self.watch = Watch(site)

    def configure(self, settings: Settings) -> None:
        """Put new settings in force. If they are bad, it raises and changes nothing."""
        self.rules = Rules(settings)
        self._router = Router(settings.pass_, strict=settings.strict_routes)
        self.site.settings = settings
        self.site.client.configure(settings.upstream_timeout, _upstream_key(settings))

    def route(self, method: str, raw_path: str, *, has_body: bool = True) -> Route:
        return self._router.resolve(self.watch.state, method, raw_path, has_body)

    async def judge(self, route: Route, request: Request) -> Verdict:
        count, held, job, losses = _NO_COUNT, 0, None, self.watch.losses
        try:
            if route.barrier or route.api.read is None:
                if request.fingerprints is not None:
                    await _work_on(request, partial(_only_fingerprint, route, request))
                return Refuse(route.barrier) if route.barrier else Admit(count, request.body)
            job, tally = await self._read(route, request)
            if tally is None:
                return Admit(count, request.body)
            if tally.weight:
                request.hold(tally.weight)
                held = tally.weight
            count, window = await tally.finish()
            if not (job.exact and job.billed_whole):
                count = replace(count, exact=count.exact and job.exact, source="estimate")
            limits = self.rules.limits(window, request.cap)
            await tally.check_uncut(count, limits)
            output = _apply_rules(job, count, limits)
            body = request.body
            if output and job.output:
                rewrite = partial(_with_limit, route, request, job.output, output)
                body = await _work_on(request, rewrite)
            if self.watch.losses != losses:
                raise not_ready("the server went away or changed while this request was counted")
            return Admit(count, body, output, job.may_cut)
        except Refusal as refusal:
            return Refuse(refusal.renaming(job.renamed if job else None).detached(), count)
        finally:
            if held:
                request.hold(-held)

    async def confirm(self, route: Route, request: Request, admit: Admit, billed: int) -> Verdict:
        """Judge again after an odd bill, if the fault may be the local tokenizer's.

        The tokenizer is given up only if the server's own count of the same request differs.
        """
        count, counter = admit.count, route.backend.counter
        if count.source != "local" or not counter:
            return admit
        if not counter.remote:
            counter.give_up_local(
                f"it counted {count.total} tokens where the server billed {billed}"
            )
            self.watch.doubt()
            return admit
        again = await self.judge(
            route, replace(request, may_count_locally=False, fingerprints=None)
        )
        if again.count and again.count.total != count.total:
            theirs = again.count.total
            counter.give_up_local(f"it counted {count.total} tokens where /tokenize gave {theirs}")
        return again

    async def _read(self, route: Route, request: Request) -> tuple[Job[Any], Tally | None]:
        caller = Caller(None, request.headers, request.brings_key)
        while True:
            try:
                return await _work_on(request, partial(self._read_now, route, request, caller))
            except Lesson as lesson:
                learn = lesson.learn
            except Closed as closed:
                raise not_guarded(route.path, str(closed)) from None
            # Out here the exception is gone, and the parsed body with it.
            await learn(caller)

    def _read_now(
        self, route: Route, request: Request, caller: Caller
    ) -> tuple[Job[Any], Tally | None]:
        """The parsed body does not outlive this call, since it can take many times its bytes."""
        api, backend = route.api, route.backend
        body = _parse(route, request)
        check_fields(body, self.rules.settings.logits_processor_pattern)
        job = backend.read(api, body)
        if not job.prompts:
            return job, None
        if not isinstance(job.model, str | None) or len(job.model or "") > _LONGEST_MODEL_NAME:
            raise invalid("`model` must be the name of a model.", "model")
        cap, total_cap = self.rules.caps(request.cap)
        reach = min(cap, max(backend.longest_model_len, _ALWAYS_COUNTED))
        if request.true_size:
            reach = total_cap = UNLIMITED
        elif job.needs_true_size:
            reach = max(reach, _TRUE_SIZE_REACH)
        caller.model, caller.reach, caller.total_reach = job.model, reach, total_cap
        caller.may_count_locally = request.may_count_locally
        job.may_cut = backend.holds_reply(api, job)
        tally = backend.tally(api, job, caller, len(request.body))
        job.prompts = ()
        return job, tally


@asynccontextmanager
async def open_gate(settings: Settings, *, may_run: bool = True) -> AsyncIterator[Gate]:
    """Load all that can be loaded before a server is asked. A fault here is a BadSetting.

    `may_run` allows a tiny request to be run on the model, to test a count.
    """
    tokenizer = LocalTokenizer(settings.tokenizer) if settings.tokenizer else None
    async with Client(settings.upstream_timeout, _upstream_key(settings)) as client:
        yield Gate(Site(settings, client, tokenizer, may_run))


def _work_on(request: Request, work: Callable[[], workers.Result]) -> Awaitable[workers.Result]:
    """Run work that parses the body, if there is the memory for it."""
    size = len(request.body)
    charge = parsing_charge(size)
    return _charged(request, charge, work) if charge else workers.run(size, work)


async def _charged(
    request: Request, charge: int, work: Callable[[], workers.Result]
) -> workers.Result:
    request.hold(charge)
    try:
        return await workers.run(len(request.body), work)
    finally:
        request.hold(-charge)


def _parse(route: Route, request: Request) -> JsonObject:
    found = request.fingerprints
    try:
        body = route.backend.parse(route.api, request.body, request.content_type)
        if found == []:
            found += fingerprint.fingerprints(body, route.api.content)
        return body
    finally:
        if found == []:
            found.append(fingerprint.of_bytes(request.body))


def _only_fingerprint(route: Route, request: Request) -> None:
    with suppress(Refusal):
        _parse(route, request)


def _apply_rules(job: Job[Any], count: Count, limits: Limits) -> OutputLimit | None:
    ask = job.output
    generates = job.answers or ask is not None
    check_length(count, limits, generates=generates, param=job.param, name_of=job.name_of)
    if count.at_least:
        raise uncountable(job.param, f"the server stopped counting at {count.longest - 1} tokens")
    if job.total_param:
        check_total(count, limits, job.total_param)
    output = decide_output(ask, count, limits) if ask else None
    if job.truncation:
        asked = (ask.tokens or ask.unset_means or 0) if ask else 0
        tokens = output.tokens if output else asked
        check_truncation(job.truncation, count, limits, tokens, job.name_of)
    return output


def _with_limit(route: Route, request: Request, ask: OutputAsk, output: OutputLimit) -> bytes:
    body = route.backend.parse(route.api, request.body, request.content_type)
    write_limit(body, ask, output.tokens)
    return encode(body)


def _upstream_key(settings: Settings) -> str | None:
    key = settings.upstream_api_key
    return key.get_secret_value() if key else None
