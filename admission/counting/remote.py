"""Counting by vLLM's own /tokenize, which is the authority."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from admission.core.errors import Code, Refusal, invalid, not_ready, uncountable
from admission.core.facts import LASTING, Facts
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.counting.callorder import PROBE, put_names_first
from admission.counting.calls import CountingCalls, TooLongToCount, are_ids, map_bounded
from admission.counting.conversation import with_effort_as_argument
from admission.counting.messages import as_chat
from admission.counting.prompts import Chat, Text, is_media
from admission.runtime import workers
from admission.runtime.client import Client

_CHECK_SECONDS = 20
_KEPT_CHARS = 200
_MOST_TOKENS_PER_CHAR = 4
_TOKENIZE_LIMIT = re.compile(r"maximum context length is (\d+) tokens")
_WITH_IMAGES = re.compile(r"Input length \((\d+)\) exceeds")
# All that vLLM says of a lone surrogate in the text that it tokenizes.
_NOT_UNICODE = "TextEncodeInput must be"


@dataclass(frozen=True, slots=True)
class Query:
    """A prompt as the call that counts it. It takes far less memory than the parsed form."""

    route: str
    payload: bytes
    names_first: bool = False


class RemoteTokenizer:
    def __init__(self, client: Client, origin: str, facts: Facts) -> None:
        self.calls = CountingCalls(client, origin)
        # The length in the latest reply for each model. It shows a restart before a poll does.
        self.model_lens = Facts(seconds=LASTING)
        # From 0.33 the server may map an effort to another, so it must be left to read the field.
        self.reads_effort = True
        self.shortens_ids = False
        self._facts = facts

    async def check(self) -> list[int]:
        """Raise unless a count can be had now: `not_ready` only if there is no such route."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                return await self.ids(Text("ready", add_special_tokens=False), Caller())
        except TimeoutError:
            silent = f"{self.calls.origin}/tokenize was silent for {_CHECK_SECONDS} s"
            raise Refusal(Code.UPSTREAM_TIMEOUT, silent) from None

    async def ask_if_it_reads_effort(self) -> bool:
        """A /tokenize that reads `reasoning_effort` rejects a number there."""
        asked = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": 7}
        answer = await self.calls.send("/tokenize", encode(asked), Caller())
        return answer.status == 400 and "reasoning_effort" in answer.complaint

    async def ask_if_it_shortens_ids(self) -> bool:
        """With Mistral's tokenizer the chat route keeps nine characters, and /tokenize no more."""
        long = encode(PROBE.request).replace(b"call12345", b"call_0123456789")
        statuses = [
            (await self.calls.send("/tokenize", one, Caller())).status
            for one in (long, encode(PROBE.request))
        ]
        return statuses == [400, 200]

    def query(self, prompt: Text | Chat, caller: Caller) -> Query:
        named = {} if caller.model is None else {"model": caller.model}
        if isinstance(prompt, Text):
            text = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
            return Query("/tokenize", encode(named | text))
        request = prompt.request if self.reads_effort else with_effort_as_argument(prompt.request)
        if self.shortens_ids and prompt.route == "/tokenize":
            request = request | {"messages": list(map(_with_short_ids, request["messages"]))}
        return Query(prompt.route, encode(named | request), prompt.names_first)

    async def ids(self, prompt: Text | Chat, caller: Caller) -> list[int]:
        return await self.ids_of(self.query(prompt, caller), caller)

    async def spelling(self, chat: Chat, caller: Caller) -> str:
        asked = self.query(Chat(chat.request | {"return_token_strs": True}), caller)
        reply = await self._ask("/tokenize", asked.payload, caller)
        if isinstance(spelled := reply.get("token_strs"), list):
            return "".join(map(str, spelled))
        if not are_ids(ids := reply.get("tokens")):
            raise self.calls.failed("/tokenize", "answered with no list of tokens")
        return await self._text(ids, caller)  # SGLang spells no tokens

    async def ids_of_each(self, prompts: Sequence[Text], caller: Caller) -> list[list[int]]:
        return await map_bounded(partial(self.ids, caller=caller), prompts)

    async def length(self, query: Query, caller: Caller) -> int:
        if query.route != "/tokenize":
            return await self._messages_length(query, caller)
        ids = await self.ids_of(query, caller)
        if query.names_first and await self._prints_calls(caller):
            text = await self._text(ids, caller)
            texts = [Text(one, add_special_tokens=False) for one in (put_names_first(text), text)]
            reordered, as_rendered = map(len, await self.ids_of_each(texts, caller))
            return len(ids) + reordered - as_rendered
        return len(ids)

    async def length_in_pieces(self, query: Query, caller: Caller, limit: int) -> int:
        """For a prompt over /tokenize's own limit: a few tokens off, where a seam splits a word."""
        pieces: list[str] = []

        def shortened(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: shortened(item) for key, item in value.items()}
            if isinstance(value, list):
                return [shortened(item) for item in value]
            if not isinstance(value, str) or len(value) < _KEPT_CHARS or is_media(value):
                return value
            opening, *rest = _split(value, _KEPT_CHARS)
            pieces.extend(_split("".join(rest), max(limit // _MOST_TOKENS_PER_CHAR, _KEPT_CHARS)))
            return opening

        short = Query(query.route, encode(shortened(json.loads(query.payload))))
        texts = [Text(piece, add_special_tokens=False) for piece in pieces]
        rest = sum(map(len, await self.ids_of_each(texts, caller)))
        return await self.length(short, caller) + rest

    async def ids_of(self, query: Query, caller: Caller) -> list[int]:
        reply = await self._ask("/tokenize", query.payload, caller)
        tokens, model_len = reply.get("tokens"), reply.get("max_model_len")
        if not are_ids(tokens) or reply.get("count", len(tokens)) != len(tokens):
            raise self.calls.failed("/tokenize", "answered with no list of tokens")
        if isinstance(model_len, int) and model_len > 0:
            self.model_lens.put(caller.model or "", model_len)
        return tokens

    async def _messages_length(self, query: Query, caller: Caller) -> int:
        try:
            return await self._ask_messages(query, caller)
        except TooLongToCount as stopped:
            # The Messages routes stop at the model's length. /tokenize goes on.
            def restate() -> Query:
                return self.query(Chat(as_chat(json.loads(query.payload))), caller)

            chat = await workers.run(len(query.payload), restate)
            return max(await self.length(chat, caller), stopped.at_least)

    async def _ask_messages(self, query: Query, caller: Caller) -> int:
        try:
            length = (await self._ask(query.route, query.payload, caller)).get("input_tokens")
        except Refusal as refusal:
            if refusal.code is not Code.UNCOUNTABLE:
                raise
            # `vllm launch render`, which lets `check` run with no GPU, has only this route. It
            # wants an output limit, above any thinking budget.
            limit = b'{"max_tokens":%d,' % self.model_lens.get("", 1)
            reply = await self._ask("/v1/messages/render", limit + query.payload[1:], caller)
            length = len(ids) if are_ids(ids := reply.get("token_ids")) else None
        if not isinstance(length, int) or length < 0:
            raise self.calls.failed(query.route, "answered with no count")
        return length

    async def _prints_calls(self, caller: Caller) -> bool:
        async def ask() -> bool:
            text = await self._text(await self.ids(PROBE, caller), caller)
            return put_names_first(text) != text

        try:
            return await self._facts.learn("prints calls", ask)
        except Refusal:
            return True  # unknown, and the longer way is right for any template

    async def _text(self, ids: list[int], caller: Caller) -> str:
        named = {} if caller.model is None else {"model": caller.model}
        reply = await self._ask("/detokenize", encode({**named, "tokens": ids}), caller)
        if not isinstance(text := reply.get("prompt", reply.get("text")), str):
            raise self.calls.failed("/detokenize", "answered with no text")
        return text

    async def _ask(self, route: str, payload: bytes, caller: Caller) -> JsonObject:
        answer = await self.calls.send(route, payload, caller)
        if answer.status == 200:
            return answer.body
        said = answer.complaint
        if answer.status in (404, 405) and not said:
            if route == "/tokenize":
                raise not_ready(f"{self.calls.origin} has no /tokenize")
            raise uncountable("messages", f"the server has no {route}")
        if answer.status == 400 and (limit := _TOKENIZE_LIMIT.search(said[:100])):
            raise TooLongToCount(int(limit[1]) + 1)
        if answer.status == 400 and (size := _WITH_IMAGES.match(said)):
            raise TooLongToCount(int(size[1]))
        if answer.status == 400 and said.startswith(_NOT_UNICODE):
            why = f"The prompt holds a lone surrogate, which is not valid Unicode: {said}"
            raise invalid(why)
        raise self.calls.blame(route, answer, caller)


def _with_short_ids(holder: Any) -> Any:
    if not isinstance(holder, dict):
        return holder
    ids = {k: v[-9:] for k in ("id", "tool_call_id") if isinstance(v := holder.get(k), str)}
    calls = holder.get("tool_calls")
    shortened = {"tool_calls": list(map(_with_short_ids, calls))} if isinstance(calls, list) else {}
    # Beside a null content, /tokenize parses the calls into a form that Mistral rejects.
    return {key: one for key, one in holder.items() if one is not None} | ids | shortened


def _split(text: str, most: int) -> Iterator[str]:
    """Pieces of at most so many characters, each of which starts at a space where there is one."""
    start = 0
    while start < len(text):
        end = start + most
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end
