"""What the model at hand does not read, found with one tiny chat for each place."""

from admission.core.errors import Code
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.server import Finding, Server
from admission.core.verdict import Refuse, Verdict
from admission.gate import Gate, Request
from admission.tokenizer.probes import PROBE_TOOLS
from admission.wire.apis import CHAT

_ASK = {"role": "user", "content": "Why?"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": "{}"}}
_RESULT = {"role": "tool", "tool_call_id": "call12345", "content": "42"}


def _chat(*turns: tuple[str, str] | JsonObject, **fields: object) -> JsonObject:
    said = [one if isinstance(one, dict) else {"role": one[0], "content": one[1]} for one in turns]
    return {"messages": said, "max_tokens": 1, **fields}


_SAMPLES = {
    "a system message": _chat(("system", "Be brief."), _ASK),
    "a later system message": _chat(_ASK, ("assistant", "So."), ("system", "Go."), ("user", "Hm")),
    "developer messages": _chat(("developer", "Be brief."), _ASK),
    "documents": _chat(_ASK, documents=[{"text": "It rained."}]),
    "tools": _chat(_ASK, tools=PROBE_TOOLS[1:]),
    "names": _chat(_ASK | {"name": "Ada"}),
    "past reasoning": _chat(
        _ASK,
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "reasoning_content": "Hm."},
        ("user", "And?"),
    ),
}
_RESULTS = _chat(_ASK, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT)


async def blind_spots(gate: Gate, server: Server, model: JsonObject) -> list[Finding]:
    if not server.shows_prompts:
        text = f"{server.title} offers no way to find out what text its template leaves out"
        return [Finding("note", "template", text)]
    unread, rendered = [], False
    for name, sample in (_SAMPLES | {"tool results": _RESULTS}).items():
        verdict = await _judge(gate, model | sample)
        is_lost = isinstance(verdict, Refuse) and verdict.refusal.code is Code.TRUNCATION_REFUSED
        unread += [name] if is_lost or (verdict.unread and sample is not _RESULTS) else []
        rendered |= bool(verdict.count)
    if not unread:
        return [
            Finding("ok", "template", "it leaves out none of the usual kinds of text")
        ] * rendered
    return [Finding("note", "template", f"the model never sees: {', '.join(unread)}")]


async def why_no_tools(gate: Gate, model: JsonObject) -> str | None:
    """The server's reason, if it rejects a chat that has tools."""
    verdict = await _judge(gate, model | _SAMPLES["tools"])
    if isinstance(verdict, Refuse) and verdict.refusal.code is Code.INVALID_REQUEST:
        cure = "Choose a model whose chat template takes them."
        return f"the server rejects them: {verdict.refusal.message.rstrip('.')}. {cure}"
    return None


async def _judge(gate: Gate, chat: JsonObject) -> Verdict:
    with (caller := Caller()).lifetime:
        return await gate.judge(gate.route("POST", CHAT.name), Request(encode(chat), caller=caller))
