"""Stands between the proxy and a real server. The server counts, and the answers are canned.

The canned model reads a long file again and again, writes a summary when asked, and then ends.
"""

import asyncio
import json
import re

from aiohttp import web

from tests.standins.base import EVENTS, StandIn
from tests.support.sweep import billed

LAST_WORDS = "The task is finished."
_SHELLS = {"exec_command": "cmd", "Bash": "command", "bash": "command"}
_ASKS_FOR_A_SUMMARY = re.compile("summar(y|ize) |COMPACTION", re.IGNORECASE)


class Canner(StandIn):
    def __init__(self, server, reads, *, renders=False):
        super().__init__(0)
        self._server, self._renders = server, renders
        self.reads_left, self.summaries, self.sizes = reads, 0, []

    async def handle(self, request):
        raw, form = await request.read(), _FORMS.get(request.path)
        if not form:
            kind = {"Content-Type": "application/json"}
            reply = await asyncio.to_thread(
                self._server.send, request.method, request.path_qs, raw, kind
            )
            return web.Response(body=reply.body, status=reply.status, headers=kind)
        body = json.loads(raw)
        self.sizes.append(tokens := await asyncio.to_thread(self._bill, request.path, body))
        step = self._next_step(body)
        if not body.get("stream"):
            return web.json_response(_WHOLE_FORMS[request.path](tokens, *step))
        events = form(tokens, *step)
        frames = (
            f"event: {one.get('type')}\n" * ("type" in one) + f"data: {json.dumps(one)}\n\n"
            for one in events
        )
        return web.Response(
            text="".join(frames) + "data: [DONE]\n\n" * (form is _chat), content_type=EVENTS
        )

    def _bill(self, path, body):
        body = {key: one for key, one in body.items() if not key.startswith("stream")}
        if self._renders:
            return len(self._server.post(f"{path}/render", body).json["token_ids"])
        return billed(self._server, path, body | {"max_tokens": 1, "max_output_tokens": 1})

    def _next_step(self, body):
        """A text, and the name and the arguments of a call if there is one."""
        turns = [
            one for one in body.get("messages") or body["input"] if one.get("role") != "system"
        ]
        names = (tool.get("function", tool).get("name") for tool in body.get("tools") or ())
        shell = next((name for name in names if name in _SHELLS), None)
        last = json.dumps(turns[-1])
        is_asked = "were being read" not in last and _ASKS_FOR_A_SUMMARY.search(last)
        # opencode asks for a title at the start, and later for a summary, both with no tools.
        if self.sizes[2:] and (is_asked or not shell):
            self.summaries += 1
            return "<summary>The notes were being read.</summary>", None, None
        if not (shell and self.reads_left):
            return LAST_WORDS if shell else "Notes", None, None
        self.reads_left -= 1
        arguments = {_SHELLS[shell]: f"tail -n +{self.reads_left + 1} notes.txt"}
        return (
            f"{self.reads_left} to go.",
            shell,
            json.dumps(
                arguments | {"description": "Read"} if shell != "exec_command" else arguments
            ),
        )


def _chat(tokens, text, name, arguments):
    call = {"index": 0, "id": f"call_{tokens}", "type": "function"}
    calls = (
        {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]}
        if name
        else {}
    )
    yield {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text, **calls}}]}
    ended = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if name else "stop"}
    yield {
        "choices": [ended],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9},
    }


def _responses(tokens, text, name, arguments):
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }
    call = {
        "type": "function_call",
        "call_id": f"call_{tokens}",
        "name": name,
        "arguments": arguments,
    }
    yield {"type": "response.created", "response": {"id": "r"}}
    for item in [said, call] if name else [said]:
        yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": tokens, "output_tokens": 9, "total_tokens": tokens + 9}
    yield {"type": "response.completed", "response": {"id": "r", "usage": usage}}


def _messages(tokens, text, name, arguments):
    usage = {"input_tokens": tokens, "output_tokens": 9}
    message = {
        "id": f"m{tokens}",
        "type": "message",
        "role": "assistant",
        "model": "smol",
        "content": [],
    }
    yield {"type": "message_start", "message": message | {"usage": usage}}
    blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})]
    call = {"type": "tool_use", "id": f"call_{tokens}", "name": name, "input": {}}
    blocks += [(call, {"type": "input_json_delta", "partial_json": arguments})] if name else []
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if name else "end_turn"},
        "usage": usage,
    }
    yield {"type": "message_stop"}


def _whole_chat(tokens, text, name, arguments):
    first, last = _chat(tokens, None if name else text, name, arguments)
    choice = last["choices"][0] | {"message": first["choices"][0]["delta"]}
    named = {"id": "c", "object": "chat.completion", "created": 1, "model": "smol"}
    return named | {"choices": [choice], "usage": last["usage"]}


def _whole_response(tokens, *step):
    *_, item_done, completed = _responses(tokens, *step)
    item = item_done["item"] | {"id": f"item_{tokens}", "status": "completed"}
    named = {"object": "response", "created_at": 1, "model": "smol", "status": "completed"}
    return completed["response"] | named | {"id": f"resp_{tokens}", "output": [item]}


_WHOLE_FORMS = {"/v1/chat/completions": _whole_chat, "/v1/responses": _whole_response}
_FORMS = {"/v1/chat/completions": _chat, "/v1/responses": _responses, "/v1/messages": _messages}
