"""Find out what a server's chat template leaves out, by having the server render with it."""

from collections.abc import Awaitable, Callable

from admission.backends.calls import TooLongToCount
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject
from admission.core.server import Finding
from admission.tokenizer.probes import PROBE_TOOLS

_NO_TOOLS = (
    "the chat template never prints tools, so the model is not told of any that a request "
    "declares; give the server a template that does"
)


async def template_findings(count: Callable[[JsonObject], Awaitable[int]]) -> tuple[Finding, ...]:
    """`count` gives the server's count of a chat."""
    asked: JsonObject = {"messages": [{"role": "user", "content": "Hi"}]}
    try:
        bare, offered = await count(asked), await count(asked | {"tools": PROBE_TOOLS[:1]})
    except TooLongToCount:
        return ()
    except Refusal as refusal:
        if refusal.blames_client:
            return ()  # there is no template, or the server itself says that it takes no tools
        raise
    return (Finding("note", "template", _NO_TOOLS),) if bare == offered else ()
