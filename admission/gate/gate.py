"""The gate: a request goes in, and a verdict comes out. The proxy and every command share it.

It works in two steps:

    parse   decodes the JSON, and keeps only what the next step needs (parsing.py)
    judge   finishes the count, compares it with the limits (fitting.py), looks for text that the
            model would never see (unread.py), and rewrites the body if it must

They are apart because the ledger needs a *fingerprint*, or digest, of each prompt. The first step
makes those, so they are at hand even if the client leaves during the slow second one.

The gate knows no kind of server, and no HTTP. All that is particular to a server is in the Endpoint
that the route names. A fault is never raised to the gate's caller: it is the verdict's `refusal`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from admission.backends.probe import Site
from admission.backends.routes import Route, Router
from admission.backends.watch import Watch
from admission.config.policy import Policy
from admission.config.settings import Settings
from admission.core.endpoint import Cuts, Measurement
from admission.core.errors import Refusal
from admission.core.inputs import advice_for
from admission.core.jsonbody import encode
from admission.core.limits import Limits
from admission.core.output import OutputAsk, OutputLimit, write_limit
from admission.core.unread import check_unread, places
from admission.core.verdict import Scope, Verdict
from admission.counting.local import LocalTokenizer
from admission.gate.fitting import check_fit
from admission.gate.parsing import Parsed, PendingJob, parse_request
from admission.gate.request import Request
from admission.gate.roles import DEVELOPER_AS_SYSTEM, with_developer_as_system
from admission.gate.unread import find_unread
from admission.runtime.client import Client


class Gate:
    """Judges requests for one server, by the settings in force."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.configure(site.settings)
        self.watch = Watch(site)

    def configure(self, settings: Settings) -> None:
        """Put new settings in force. If they are bad, it raises and changes nothing."""
        self.policy = Policy(settings)
        self._router = Router(settings.upstream, settings.pass_, strict=settings.strict_routes)
        self.site.settings = settings
        self.site.client.configure(settings.upstream_timeout, settings.upstream_api_key)

    def route(self, method: str, raw_path: str, *, has_body: bool = True) -> Route:
        """Find the row of the server's table that a request is for."""
        return self._router.resolve(self.watch.state, method, raw_path, has_body)

    async def verdict_on(self, route: Route, request: Request) -> Verdict:
        """Take both steps, for a caller that has nothing to do between them."""
        return await self.judge(await self.parse(route, request))

    async def parse(self, route: Route, request: Request) -> Parsed:
        """Read a request's body."""
        return await parse_request(route, request, self.policy)

    async def judge(self, parsed: Parsed) -> Verdict:
        """Count a parsed request, and admit or refuse it."""
        with_new_roles = await with_developer_as_system(parsed, self.policy)
        parsed = with_new_roles or parsed
        request, pending = parsed.request, parsed.pending
        if pending is None:
            return Verdict(parsed.refusal)
        job = pending.job

        # A refusal carries all that had been found by then.
        found = Verdict()
        try:
            with request.holding(pending.weight):
                measurement, limits = await self._measure(pending, request)
                found = Verdict(count=measurement.count, scope=_scope(job.model, limits))
                output = check_fit(job, measurement, limits)
                unread = await find_unread(pending, request.caller, measurement.template)
            unread += measurement.unread
            if unread:
                found = replace(found, unread=places(unread))
                check_unread(unread, self.policy.allowed_unread)

            changed_body = request.body if with_new_roles else None
            ask = measurement.output or job.output
            if output or job.switches_to_disable:
                rewrite = partial(_rewritten_body, pending, request, ask, output)
                changed_body = await request.work_on_body(rewrite)
        except Refusal as refusal:
            return replace(found, refusal=refusal.in_the_clients_terms(job.renamed).detached())

        rewrote = tuple(job.switches_to_disable)
        if with_new_roles:
            rewrote = (DEVELOPER_AS_SYSTEM, *rewrote)
        return replace(
            found,
            identity=pending.endpoint.identity,
            may_cut=pending.endpoint.may_cut(job),
            changed_body=changed_body,
            output=output,
            has_own_output_limit=ask is not None and ask.tokens is not None,
            rewrote=rewrote,
            answer=measurement.answer,
        )

    async def recount(self, route: Route, request: Request) -> Verdict:
        """Have the server count a request that was counted in this process, and has been sent.

        The body is parsed and read again, and its size is checked. Only that is in doubt by then,
        so unread text is not looked for, and nothing is rewritten.
        """
        caller = replace(request.caller, may_count_locally=False)
        request = replace(request, caller=caller, needs_fingerprints=False)
        parsed = await parse_request(route, request, self.policy)
        if parsed.pending is None:
            return Verdict(parsed.refusal)
        found = Verdict()
        try:
            with request.holding(parsed.pending.weight):
                measurement, limits = await self._measure(parsed.pending, request)
            found = Verdict(count=measurement.count)
            check_fit(parsed.pending.job, measurement, limits)
        except Refusal as refusal:
            return replace(found, refusal=refusal.detached())
        return found

    async def _measure(self, pending: PendingJob, request: Request) -> tuple[Measurement, Limits]:
        """Finish a count, and give it with the limits that apply to this request."""
        measurement = await pending.pending_count.finish()
        count = measurement.count.within(pending.job.slack)
        doubt = measurement.doubt or pending.job.doubt
        count = pending.endpoint.identity.confirmations.settle(count, doubt)
        measurement = replace(measurement, count=count)
        slides = Cuts.BY_SLIDING in pending.endpoint.cuts
        return measurement, self.policy.limits(measurement.window, request.cap, slides)


@asynccontextmanager
async def open_gate(settings: Settings, *, may_run: bool = True) -> AsyncIterator[Gate]:
    """Load all that can be loaded before a server is asked. A fault here is a BadSetting.

    `may_run` allows a tiny request to be run on the model, to test a count.
    """
    tokenizer = None
    if settings.tokenizer and settings.tokenizer != "auto":
        tokenizer = LocalTokenizer(settings.tokenizer)
    client = Client()
    async with client.session:
        yield Gate(Site(settings, client, tokenizer, may_run))


def _scope(model: str | None, limits: Limits) -> Scope:
    return Scope(model, min(limits.model_len, limits.cap), partial(advice_for, limits=limits))


def _rewritten_body(
    pending: PendingJob, request: Request, ask: OutputAsk | None, output: OutputLimit | None
) -> bytes:
    """Give the body with its output limit written in, and with no permission to cut."""
    body = pending.endpoint.parse(request.body, request.content_type)
    if ask and output:
        write_limit(body, ask, output.tokens)
    for name, value in pending.job.switches_to_disable.items():
        if value is None:
            del body[name]
        else:
            body[name] = value
    return encode(body)
