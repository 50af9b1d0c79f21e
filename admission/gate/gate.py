"""Parse, count, judge: a request goes in and a verdict comes out. Every command shares it."""

from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from admission.apis import fingerprint
from admission.apis.common import CHAT
from admission.apis.skeleton import Skeleton, skeletons
from admission.backends.probe import Site
from admission.backends.routes import Route, Router
from admission.backends.watch import Watch
from admission.config.rules import Rules
from admission.config.settings import Cap, Settings
from admission.core.count import NO_COUNT, Count
from admission.core.errors import (
    BadSetting,
    Refusal,
    Unguardable,
    invalid,
    not_guarded,
    uncountable,
)
from admission.core.facts import taught
from admission.core.inputs import advice_for, check_length, check_total, check_truncation
from admission.core.job import Allowance, Caller, Job
from admission.core.jsonbody import JsonObject, encode, parse_json, parsing_charge
from admission.core.limits import UNLIMITED, Limits
from admission.core.output import OutputLimit, decide_output, least_output, write_limit
from admission.core.server import Cuts, Endpoint, Measurement, PendingCount
from admission.core.unread import Place, Unread, check_unread, places
from admission.core.verdict import Admit, Refuse, Scope, Verdict, summary
from admission.counting.local import LocalTokenizer
from admission.gate.unread import find_unread
from admission.runtime import workers
from admission.runtime.client import Client

Prompt = TypeVar("Prompt")

# A cap set far above the model length must not make the proxy tokenize that far.
_ALWAYS_COUNTED = 32_000
# How far counting goes for an API whose clients need the true size of a prompt that is refused.
_TRUE_SIZE_REACH = 250_000
_LONGEST_MODEL_NAME = 4096


@dataclass(frozen=True, slots=True)
class Request:
    """A body, and what the gate must know of who sent it."""

    body: bytes
    content_type: str = "application/json"
    caller: Caller = field(default_factory=Caller)
    # This client's own cap, if it has one.
    cap: Cap | None = None
    # Is told of the memory that judging takes up, and with a negative size, gives back.
    hold: Callable[[int], None] = lambda size: None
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
        self._router = Router(settings.upstream, settings.pass_, strict=settings.strict_routes)
        self.site.settings = settings
        self.site.client.configure(settings.upstream_timeout, settings.upstream_api_key)

    def route(self, method: str, raw_path: str, *, has_body: bool = True) -> Route:
        return self._router.resolve(self.watch.state, method, raw_path, has_body)

    async def judge(self, route: Route, request: Request) -> Verdict:
        try:
            if route.endpoint and not route.barrier:
                return await self._judge(route, route.endpoint, request)
            if request.fingerprints is not None:
                await _work_on(request, partial(_only_fingerprint, route, request))
        except Refusal as refusal:
            return Refuse(refusal.detached())
        return Refuse(route.barrier) if route.barrier else Admit(request.body)

    async def scope_of(self, model: str) -> Scope:
        """A model's limit. Ollama tells it only once a request has loaded the model."""
        with (caller := Caller()).lifetime:
            request = Request(encode({"model": model, **(CHAT.sample or {})}), caller=caller)
            verdict = await self.judge(self.route("POST", CHAT.name), request)
        if not verdict.scope:
            raise BadSetting(
                f"cannot find the context length of {model}: {summary(verdict)['message']}"
            )
        return verdict.scope

    async def _judge(self, route: Route, endpoint: Endpoint[Prompt], request: Request) -> Verdict:
        job, tally, made = await self._read(route, endpoint, request)
        if tally is None:
            return Admit(request.body)
        count, unread, scope = NO_COUNT, list[Unread](), None
        try:
            with _holding(request, tally.weight + _weight(made)):
                if rewritten := await self._with_developer_as_system(
                    route, endpoint, request, made
                ):
                    return rewritten
                measure = await tally.finish()
                count = measure.count.within(job.slack)
                slides = Cuts.BY_SLIDING in endpoint.cuts
                limits = self.rules.limits(measure.window, request.cap, slides)
                scope = Scope(
                    job.model, min(limits.model_len, limits.cap), partial(advice_for, limits=limits)
                )
                if measure.check:
                    await measure.check(limits)
                output, body = _apply_rules(job, count, limits, measure), request.body
                unread = await _unread(endpoint, request, made, measure.template)
            check_unread(unread, self.rules.allowed_unread)
            if output or job.switches_off:
                rewrite = partial(_rewritten, endpoint, request, job, output)
                body = await _work_on(request, rewrite)
        except Refusal as refusal:
            return Refuse(refusal.renaming(job.renamed).detached(), count, places(unread), scope)
        return Admit(
            body,
            count,
            endpoint.identity,
            output,
            endpoint.may_cut(job),
            places(unread),
            scope,
            rewrote=tuple(job.switches_off),
            answer=measure.answer,
        )

    async def _with_developer_as_system(
        self, route: Route, endpoint: Endpoint[Prompt], request: Request, made: list[Skeleton]
    ) -> Verdict | None:
        """None unless that change is asked for and helps. It is settled before the dear count."""
        settings = self.rules.settings
        is_asked_for = settings.developer_as_system and not settings.shadow
        if not (is_asked_for and any(Place.DEVELOPER in one.places for one in made)):
            return None
        try:
            if Place.DEVELOPER not in places(await _unread(endpoint, request, made, None)):
                return None
        except Refusal:
            return None
        body = await _work_on(request, partial(_as_system, endpoint, request))
        if body is None:
            return None
        with _holding(request, len(body)):
            verdict = await self._judge(route, endpoint, replace(request, body=body))
        if Place.SYSTEM in verdict.unread:
            return None
        return (
            replace(verdict, rewrote=("developer-as-system", *verdict.rewrote))
            if isinstance(verdict, Admit)
            else verdict
        )

    async def _read(
        self, route: Route, endpoint: Endpoint[Prompt], request: Request
    ) -> tuple[Job[Prompt], PendingCount | None, list[Skeleton]]:
        def read() -> tuple[Job[Prompt], PendingCount | None, list[Skeleton]]:
            """The parsed body does not outlive this, since it can take many times its bytes."""
            made = _outline(endpoint, request, body := _parse(route, request))
            job = endpoint.read(body)
            if not job.prompts:
                return job, None, []
            if not isinstance(job.model, str | None) or len(job.model or "") > _LONGEST_MODEL_NAME:
                raise invalid("`model` must be the name of a model.", "model")
            tally = endpoint.count(job, self._caller(route, request, job.model))
            return replace(job, prompts=()), tally, made

        try:
            return await taught(partial(_work_on, request, read), request.caller)
        except Unguardable as why:
            raise not_guarded(route.path, str(why)) from None

    def _caller(self, route: Route, request: Request, model: str | None) -> Caller:
        caller, (cap, total_cap) = request.caller, self.rules.caps(request.cap)
        reach = min(cap, max(route.server.longest_model_len, _ALWAYS_COUNTED))
        if caller.true_size:
            reach = total_cap = UNLIMITED
        elif route.api.needs_true_size:
            reach = max(reach, _TRUE_SIZE_REACH)
        return replace(
            caller,
            model=model,
            is_client=True,
            size=len(request.body),
            allowance=Allowance(len(request.body)),
            count_limit=reach,
            total_count_limit=total_cap,
        )


@asynccontextmanager
async def open_gate(settings: Settings, *, may_run: bool = True) -> AsyncIterator[Gate]:
    """Load all that can be loaded before a server is asked. A fault here is a BadSetting.

    `may_run` allows a tiny request to be run on the model, to test a count.
    """
    named = None if settings.tokenizer == "auto" else settings.tokenizer
    tokenizer = LocalTokenizer(named) if named else None
    client = Client()
    async with client.session:
        yield Gate(Site(settings, client, tokenizer, may_run))


@contextmanager
def _holding(request: Request, size: int) -> Iterator[None]:
    request.hold(size)
    try:
        yield
    finally:
        request.hold(-size)


async def _work_on(request: Request, work: Callable[[], workers.Result]) -> workers.Result:
    """Run work that parses the body, if there is the memory for it."""
    with _holding(request, parsing_charge(len(request.body))):
        return await workers.run(len(request.body), work)


def _outline(endpoint: Endpoint[Prompt], request: Request, body: JsonObject) -> list[Skeleton]:
    allowance = Allowance(len(request.body))
    return list(skeletons(body, endpoint.api.content, allowance)) if endpoint.show else []


def _weight(made: list[Skeleton]) -> int:
    return sum(skeleton.weight for skeleton in made)


async def _unread(
    endpoint: Endpoint[Prompt], request: Request, made: list[Skeleton], template: Hashable
) -> list[Unread]:
    return await find_unread(endpoint, made, replace(request.caller, is_client=True), template)


def _parse(route: Route, request: Request) -> JsonObject:
    found, parse = request.fingerprints, route.endpoint.parse if route.endpoint else parse_json
    try:
        body = parse(request.body, request.content_type)
        if found == []:
            found += fingerprint.fingerprints(body, route.api.content)
        return body
    finally:
        if found == []:
            found.append(fingerprint.of_bytes(request.body))


def _only_fingerprint(route: Route, request: Request) -> None:
    with suppress(Refusal):
        _parse(route, request)


def _apply_rules(
    job: Job[object], count: Count, limits: Limits, measure: Measurement
) -> OutputLimit | None:
    def name_of(index: int) -> str | None:
        """The client's name for one of several prompts."""
        several = (index > 0 or len(count.prompts) > 1) and not job.total_param
        return (
            measure.label(index) if measure.label else f"{job.param}[{index}]" if several else None
        )

    ask = job.output
    generates = job.answers or ask is not None
    needed = least_output(ask, limits) if ask else 0
    check_length(
        count, limits, generates=generates, param=job.param, name_of=name_of, output=needed
    )
    if count.at_least:
        raise uncountable(job.param, f"the server stopped counting at {count.longest - 1} tokens")
    if job.total_param:
        check_total(count, limits, job.total_param)
    output = decide_output(ask, count, limits) if ask else None
    if job.truncation:
        asked = (ask.tokens or ask.unset_means or 0) if ask else 0
        check_truncation(job.truncation, count, limits, output.tokens if output else asked, name_of)
    return output


def _as_system(endpoint: Endpoint[Prompt], request: Request) -> bytes | None:
    """None if the body has no such message to change."""
    body = endpoint.parse(request.body, request.content_type)
    lists = [turns for key in ("messages", "input") if isinstance(turns := body.get(key), list)]
    found = [
        t for turns in lists for t in turns if isinstance(t, dict) and t.get("role") == "developer"
    ]
    for turn in found:
        turn["role"] = "system"
    return encode(body) if found else None


def _rewritten(
    endpoint: Endpoint[Prompt], request: Request, job: Job[Prompt], output: OutputLimit | None
) -> bytes:
    """The body with its output limit written in, and with no permission to cut."""
    body = endpoint.parse(request.body, request.content_type)
    if output and job.output:
        write_limit(body, job.output, output.tokens)
    for name, value in job.switches_off.items():
        if value is None:
            del body[name]
        else:
            body[name] = value
    return encode(body)
