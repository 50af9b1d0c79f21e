"""What the model at hand does not read, found with one tiny request for each place."""

from admission.apis.common import CHAT
from admission.apis.decisions import SYSTEM_ONE
from admission.apis.images import tiny_image
from admission.core.api import Api
from admission.core.errors import BadSetting, Code
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.server import Diagnosis, Server
from admission.core.unread import Place
from admission.core.verdict import Scope, Verdict
from admission.gate.gate import Gate
from admission.gate.request import Request

_ASK = {"role": "user", "content": "Why?"}
_REPLY = {"role": "assistant", "content": "So."}
_ASK_AGAIN = {"role": "user", "content": "And?"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": "{}"}}
_CALLS = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": "call12345", "content": "42"}
_THOUGHT = _REPLY | {"reasoning": "Hm.", "reasoning_content": "Hm."}
_SCHEMA = {"name": "size", "schema": {"type": "integer", "description": "In metres."}}
_FORMAT = {"type": "json_schema", "json_schema": _SCHEMA}


def _chat(*messages: JsonObject, **fields: object) -> JsonObject:
    return {"messages": list(messages), "max_tokens": 1, **fields}


def _told(role: str) -> JsonObject:
    return {"role": role, "content": "Be brief."}


_WITH_TOOLS = _chat(_ASK, tools=[{"type": "function", "function": {"name": "now"}}])
# Each kind of text by its name in a sentence, with its place and a chat that holds it.
_SAMPLES = {
    "a system message": (Place.SYSTEM, _chat(_told("system"), _ASK)),
    "a later system message": (Place.SYSTEM, _chat(_ASK, _REPLY, _told("system"), _ASK_AGAIN)),
    "developer messages": (Place.DEVELOPER, _chat(_told("developer"), _ASK)),
    "documents": (Place.DOCUMENTS, _chat(_ASK, documents=[{"text": "It rained."}])),
    "tools": (Place.TOOLS, _WITH_TOOLS),
    "past tool calls": (Place.TOOL_CALLS, _chat(_ASK, _CALLS, _RESULT)),
    "tool results": (Place.TOOL_RESULTS, _chat(_ASK, _CALLS, _RESULT)),
    "descriptions in a schema": (Place.SCHEMA, _chat(_ASK, response_format=_FORMAT)),
    "names": (Place.NAME, _chat(_ASK | {"name": "Ada"})),
    "past reasoning": (Place.REASONING, _chat(_ASK, _THOUGHT, _ASK_AGAIN)),
}

_QUESTION = {"type": "noul", "instructions": "Is it lit?"}
_DECISION = {"state": "A lamp.", "questions": {"lit": _QUESTION}}
_IMAGE_OBJECT = {"type": "image", "image": tiny_image(0), "caption": "A lamp."}
# Each kind of text in a decision, with its place and the fields that hold it.
_DECISION_SAMPLES: dict[str, tuple[Place, JsonObject]] = {
    "images": (Place.IMAGES, {"images": [tiny_image(0)]}),
    "the other keys of an image object": (Place.STATE, {"state": _IMAGE_OBJECT}),
    "a question's further keys": (
        Place.QUESTIONS,
        {"questions": {"lit": _QUESTION | {"notes": "Look closely."}}},
    ),
    "top-level `instructions`": (Place.OTHER, {"instructions": "Be strict."}),
    "`context`": (Place.OTHER, {"context": "It is night."}),
}


async def shims_blind_spots(gate: Gate) -> Diagnosis:
    """Make `doctor`'s line on what the shim leaves out of a decision."""
    unread = []
    for name, (place, fields) in _DECISION_SAMPLES.items():
        verdict = await judge_sample(gate, SYSTEM_ONE, _DECISION | fields)
        if place in verdict.unread:
            unread.append(name)
    if not unread:
        return Diagnosis("ok", "decisions", "the shim leaves out none of the usual kinds of text")
    text = f"these are refused, since the shim never reads them: {', '.join(unread)}"
    return Diagnosis("note", "decisions", text)


async def blind_spots(gate: Gate, server: Server, model: JsonObject) -> list[Diagnosis]:
    """Make `doctor`'s line on the template. There is none for a model that takes no chat."""
    if not server.shows_prompts:
        text = f"{server.title} offers no way to find out what text its template leaves out"
        return [Diagnosis("note", "template", text)]
    unread = []
    takes_chats = False
    for name, (place, sample) in _SAMPLES.items():
        verdict = await judge_sample(gate, CHAT, model | sample)
        if place in verdict.unread:
            unread.append(name)
        if verdict.count:
            takes_chats = True
    if unread:
        return [Diagnosis("note", "template", f"the model never sees: {', '.join(unread)}")]
    if takes_chats:
        return [Diagnosis("ok", "template", "it leaves out none of the usual kinds of text")]
    return []


async def why_no_tools(gate: Gate, model: JsonObject) -> str | None:
    """The server's reason, if it rejects a chat that has tools."""
    verdict = await judge_sample(gate, CHAT, model | _WITH_TOOLS)
    if verdict.refusal and verdict.refusal.code is Code.INVALID_REQUEST:
        return f"the server rejects them: {verdict.refusal.message}"
    return None


async def scope_of(gate: Gate, model: str) -> Scope:
    """Find a model's limit. Ollama tells it only once a request has loaded the model."""
    verdict = await judge_sample(gate, CHAT, {"model": model, **(CHAT.sample or {})})
    if verdict.scope is None:
        why = verdict.summary()["message"]
        raise BadSetting(f"cannot find the context length of {model}: {why}")
    return verdict.scope


async def judge_sample(gate: Gate, api: Api, body: JsonObject) -> Verdict:
    """Judge a request of the proxy's own, which is not forwarded."""
    caller = Caller()
    with caller.lifetime:
        return await gate.verdict_on(
            gate.route("POST", api.name), Request(encode(body), caller=caller)
        )
