"""Count by llama.cpp's own template and tokenizer, against the length of one slot."""

from dataclasses import replace
from functools import partial
from urllib.parse import quote

from admission.backends.calls import CountingCalls, are_ids, map_bounded
from admission.backends.llamacpp.messages import as_chat
from admission.backends.llamacpp.readers import Call
from admission.core.count import Basis, Count
from admission.core.errors import invalid
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import Window
from admission.core.server import Measure, Tally
from admission.wire.reading import in_the_form_of
from admission.wire.skeleton import with_media_as_text

SETTINGS = "default_generation_settings"


def count(calls: CountingCalls, job: Job[Call], caller: Caller) -> Tally:
    queries = [(prompt.path, encode(prompt.request)) for prompt in job.prompts]
    # A list of prompts that generate is billed by one of them alone.
    billed_by_one = len(queries) > 1 and job.output is not None

    async def finish() -> Measure:
        counted = Count.of(
            await map_bounded(partial(_length, calls, caller), queries), Basis.SERVER
        )
        if billed_by_one:
            counted = replace(counted, bills=range(min(counted.prompts), counted.total + 1))
        return await _measured(counted, calls, caller)

    # A rendered prompt comes back, and is sent again.
    return Tally(sum(len(one) * (1 if path == "/tokenize" else 6) for path, one in queries), finish)


async def show(calls: CountingCalls, job: Job[Call], caller: Caller) -> str:
    (prompt,) = job.prompts
    if prompt.path == "/tokenize":
        return str(prompt.request["content"])
    with in_the_form_of("Messages", "messages"):
        chat = prompt.request if prompt.path == "/apply-template" else as_chat(prompt.request)
    chat = chat | {"messages": with_media_as_text(chat["messages"])}
    return str((await _ask(calls, "/apply-template", encode(chat), caller)).get("prompt"))


async def _measured(count: Count, calls: CountingCalls, caller: Caller) -> Measure:
    """It is asked each time, since a router has one for each model."""
    model = caller.model
    path = f"/props?model={quote(model, safe='', errors='replace')}" if model else "/props"
    props = await calls.ask(path, None, caller)
    settings = props.get(SETTINGS) or {}
    if not isinstance(length := settings.get("n_ctx"), int) or length < 1:
        raise calls.failed("/props", "answered with no n_ctx")
    default = (settings.get("params") or {}).get("n_predict")
    default = default if isinstance(default, int) and default > 0 else None
    template = hash(str(props.get("chat_template")))
    return Measure(count, Window(length, default_output=default), template=template)


async def _length(calls: CountingCalls, caller: Caller, query: tuple[str, bytes]) -> int:
    path, payload = query
    reply = await _ask(calls, path, payload, caller)
    if path == "/apply-template" and isinstance(reply.get("prompt"), str):
        # The default would miss the start token of a model that adds one.
        rendered = {"content": reply.pop("prompt"), "add_special": True}
        named = {"model": caller.model} if caller.model else {}
        reply = await _ask(calls, "/tokenize", encode(named | rendered), caller)
    length = len(ids) if are_ids(ids := reply.get("tokens")) else reply.get("input_tokens")
    if not isinstance(length, int):
        raise calls.failed(path, "answered with no count")
    return length


async def _ask(calls: CountingCalls, path: str, payload: bytes, caller: Caller) -> JsonObject:
    answer = await calls.send(path, payload, caller)
    if answer.status == 500 and answer.complaint:
        # These routes run no model. This is how they answer a body that they cannot read.
        raise invalid(f"The server rejects this request: {answer.complaint[:500]}")
    if answer.status != 200:
        raise calls.blame(path, answer, caller)
    return answer.body
