"""The lines that a person sees: where to send requests, and what became of each."""

from admission import __version__
from admission.config.settings import Settings
from admission.core.errors import Code, Refusal
from admission.runtime.logs import coloured, printable, timed
from admission.server.exchange import Exchange

# The outcomes of the log, in words. The others speak for themselves.
_OUTCOMES = {
    "shadowed": "forwarded only because of --shadow",
    "abandoned": "the client left before it was forwarded",
    "checked": "checked, and not forwarded",
    "answered": "answered by the proxy",
}
# The routes of the log that stand for no one path.
_ANY_ROUTE = ("other", "passed", "unguarded")


def describe_start(url: str, settings: Settings) -> str:
    """Say where the proxy listens, and what to tell clients."""
    lines = [
        f"admission-proxy {__version__} is listening, in front of {settings.upstream}.",
        f"Give OpenAI's clients the base URL {url}/v1, and any others {url}.",
    ]
    if settings.requires_key:
        lines.append("Clients must send one of the proxy's keys.")
    return timed(*lines)


def describe(exchange: Exchange, seconds: float) -> str:
    """Describe a request that has ended."""
    outcome, refusal = exchange.outcome()
    count = exchange.count
    scope = exchange.verdict.scope if exchange.verdict else None

    columns = [_subject(exchange)]
    if count and scope:
        at_least = "at least " if count.is_lower_bound else ""
        columns.append(f"{at_least}{count.longest:,} of {scope.limit:,} tokens")
    columns.append(_outcome_in_words(exchange, outcome))
    columns.append(f"{seconds:.1f} s")
    if exchange.unread and not refusal:
        columns.append(f"the model did not see: {', '.join(exchange.unread)}")

    line = printable("  ".join(columns))
    if refusal is None:
        return timed(line)
    return timed(line, coloured(printable(f"{refusal.code}: {_why(refusal)}")))


def _subject(exchange: Exchange) -> str:
    """A path or a name that the server does not know is the client's text, and is not shown."""
    if exchange.listed_model:
        return exchange.listed_model[:60]
    if exchange.api.name in _ANY_ROUTE:
        return f"{exchange.request.method} request"
    return f"{exchange.request.method} {exchange.api.name}"


def _outcome_in_words(exchange: Exchange, outcome: str) -> str:
    words = _OUTCOMES.get(outcome, outcome)
    if outcome == "forwarded":
        may_hold_a_prompt = exchange.api.name == "passed"
        words = "forwarded uncounted, by --pass" if may_hold_a_prompt else "had no prompt to count"
    if exchange.sent_at is None or exchange.refusal:
        return words
    if exchange.status is None:
        return f"{words}; the client left before the answer"
    if exchange.status >= 400:
        return f"{words}; the server answered with error {exchange.status}"
    return words


def _why(refusal: Refusal) -> str:
    if refusal.excess:
        return f"Too long: {refusal.excess.detail}. {refusal.excess.advice}"
    if refusal.code is not Code.INVALID_REQUEST:
        return refusal.for_the_log
    if refusal.server_status == 404:
        return "The server has no model of the name that the request gave."
    return "The request is not valid. The reason is only in the reply, as it may quote the prompt."
