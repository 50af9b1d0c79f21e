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
from admission.core.jsonbody import JsonObject, encode, merged
from admission.counting.callorder import PROBE, put_names_first
from admission.counting.calls import CountingCalls, TooLongToCount, are_ids, map_bounded
from admission.counting.conversation import with_effort_as_argument
from admission.counting.prompts import TOKENIZE, Chat, Text, is_media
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
    keeps_system_turns: bool = False


class RemoteTokenizer:
    """The tokenizer of one server, used through its routes."""

    def __init__(self, client: Client, origin: str, facts: Facts) -> None:
        self.calls = CountingCalls(client, origin)
        # The length in the latest reply for each model. It shows a restart before a probe does.
        self.model_lens = Facts(seconds=LASTING)
        # From 0.33 the server may map an effort to another, so it must be left to read the field.
        self.reads_effort = True
        self.shortens_ids = False
        self._facts = facts

    async def check(self) -> list[int]:
        """Tokenize one word, or raise. The error is `not_ready` only if the route is missing."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                return await self.ids(Text("ready", add_special_tokens=False), Caller())
        except TimeoutError:
            why = f"{self.calls.origin}/tokenize was silent for {_CHECK_SECONDS} s"
            raise Refusal(Code.UPSTREAM_TIMEOUT, why) from None

    async def ask_if_it_reads_effort(self) -> bool:
        """Send a number as `reasoning_effort`, which a /tokenize that reads the field rejects."""
        request = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": 7}
        answer = await self.calls.send(TOKENIZE, encode(request), Caller())
        return answer.status == 400 and "reasoning_effort" in answer.complaint

    async def ask_if_it_shortens_ids(self) -> bool:
        """Send a call's long id, which Mistral's tokenizer rejects, and the chat route shortens."""
        with_short_id = encode(PROBE.request)
        with_long_id = with_short_id.replace(b"call12345", b"call_0123456789")
        long_answer = await self.calls.send(TOKENIZE, with_long_id, Caller())
        short_answer = await self.calls.send(TOKENIZE, with_short_id, Caller())
        return long_answer.status == 400 and short_answer.status == 200

    def query(self, prompt: Text | Chat, caller: Caller) -> Query:
        """Make the call that counts a prompt."""
        if isinstance(prompt, Text):
            text = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
            return Query(TOKENIZE, _encode_for(caller, text))
        request = prompt.request
        if not self.reads_effort:
            request = with_effort_as_argument(request)
        if self.shortens_ids and prompt.route == TOKENIZE:
            request = request | {"messages": list(map(_with_short_ids, request["messages"]))}
        payload = _encode_for(caller, request)
        return Query(prompt.route, payload, prompt.names_first, prompt.keeps_system_turns)

    async def ids(self, prompt: Text | Chat, caller: Caller) -> list[int]:
        return await self.ids_of(self.query(prompt, caller), caller)

    async def ids_of_each(self, prompts: Sequence[Text], caller: Caller) -> list[list[int]]:
        return await map_bounded(partial(self.ids, caller=caller), prompts)

    async def ids_of(self, query: Query, caller: Caller) -> list[int]:
        """Make a call to /tokenize, and note the context length in its reply."""
        reply = await self._ask(TOKENIZE, query.payload, caller)
        ids = reply.get("tokens")
        if not are_ids(ids) or reply.get("count", len(ids)) != len(ids):
            raise self.calls.failed(TOKENIZE, "answered with no list of tokens")
        model_len = reply.get("max_model_len")
        if isinstance(model_len, int) and model_len > 0:
            self.model_lens.put(caller.model or "", model_len)
        return ids

    async def spelling(self, chat: Chat, caller: Caller) -> str:
        """Give a chat's tokens, spelled out and joined."""
        query = self.query(Chat(chat.request | {"return_token_strs": True}), caller)
        reply = await self._ask(TOKENIZE, query.payload, caller)
        if isinstance(reply.get("token_strs"), list):
            return "".join(map(str, reply["token_strs"]))
        ids = reply.get("tokens")
        if not are_ids(ids):
            raise self.calls.failed(TOKENIZE, "answered with no list of tokens")
        return await self.text(ids, caller)  # SGLang spells no tokens

    async def length(self, query: Query, caller: Caller) -> int:
        """Give the tokens in a prompt, as its own route will find them."""
        if query.route != TOKENIZE:
            return await self._ask_messages(query, caller)
        ids = await self.ids_of(query, caller)
        if query.names_first and await self._prints_calls(caller):
            return len(ids) + await self._gain_from_names_first(ids, caller)
        return len(ids)

    async def for_tokenize(self, query: Query, caller: Caller) -> Query:
        """Restate a Messages request for /tokenize, which may count further than its own route."""

        def restate() -> Query:
            request = json.loads(query.payload)
            chat = Chat(request, query.route, keeps_system_turns=query.keeps_system_turns)
            return self.query(chat.for_tokenize(), caller)

        return await workers.run(len(query.payload), restate)

    async def length_in_pieces(self, query: Query, caller: Caller, limit: int) -> int:
        """Estimate a prompt that is over /tokenize's own limit, from its long texts in pieces.

        It is a few tokens off, where a seam splits a word.
        """
        request, removed_texts = _without_long_texts(json.loads(query.payload))
        piece_chars = max(limit // _MOST_TOKENS_PER_CHAR, _KEPT_CHARS)
        pieces = [
            Text(piece, add_special_tokens=False)
            for text in removed_texts
            for piece in _split(text, piece_chars)
        ]
        removed_tokens = sum(map(len, await self.ids_of_each(pieces, caller)))
        return await self.length(Query(query.route, encode(request)), caller) + removed_tokens

    async def _gain_from_names_first(self, ids: list[int], caller: Caller) -> int:
        """Give the tokens by which a prompt grows when its calls are reordered (callorder.py)."""
        text = await self.text(ids, caller)
        versions = [
            Text(put_names_first(text), add_special_tokens=False),
            Text(text, add_special_tokens=False),
        ]
        reordered, as_rendered = await self.ids_of_each(versions, caller)
        return len(reordered) - len(as_rendered)

    async def _ask_messages(self, query: Query, caller: Caller) -> int:
        try:
            length = (await self._ask(query.route, query.payload, caller)).get("input_tokens")
        except Refusal as refusal:
            is_route_missing = refusal.code is Code.UNCOUNTABLE
            if not is_route_missing:
                raise
            length = await self._ask_render_server(query, caller)
        if not isinstance(length, int) or length < 0:
            raise self.calls.failed(query.route, "answered with no count")
        return length

    async def _ask_render_server(self, query: Query, caller: Caller) -> int | None:
        """Count on `vllm launch render`, which lets `check` run with no GPU."""
        # It wants an output limit, above any thinking budget.
        output_limit = encode({"max_tokens": self.model_lens.get("", 1)})
        reply = await self._ask("/v1/messages/render", merged(output_limit, query.payload), caller)
        ids = reply.get("token_ids")
        return len(ids) if are_ids(ids) else None

    async def _prints_calls(self, caller: Caller) -> bool:
        """Whether the template prints a past call whole, so that the order of its keys matters."""

        async def ask() -> bool:
            text = await self.text(await self.ids(PROBE, caller), caller)
            return put_names_first(text) != text

        try:
            return await self._facts.learn("prints calls", ask)
        except Refusal:
            return True  # unknown, and the longer way is right for any template

    async def text(self, ids: list[int], caller: Caller) -> str:
        """Turn token ids back into text."""
        reply = await self._ask("/detokenize", _encode_for(caller, {"tokens": ids}), caller)
        text = reply.get("prompt", reply.get("text"))
        if not isinstance(text, str):
            raise self.calls.failed("/detokenize", "answered with no text")
        return text

    async def _ask(self, route: str, payload: bytes, caller: Caller) -> JsonObject:
        answer = await self.calls.send(route, payload, caller)
        if answer.status == 200:
            return answer.body
        complaint = answer.complaint
        if answer.status in (404, 405) and not complaint:
            if route == TOKENIZE:
                raise not_ready(f"{self.calls.origin} has no /tokenize")
            raise uncountable("messages", f"the server has no {route}")
        if answer.status == 400:
            raise_if_known(complaint)
        raise self.calls.blame(route, answer, caller)


def raise_if_known(complaint: str) -> None:
    """Raise the proxy's own error for those complaints of vLLM's that it understands."""
    if limit := _TOKENIZE_LIMIT.search(complaint[:100]):
        raise TooLongToCount(int(limit[1]) + 1)
    if size := _WITH_IMAGES.match(complaint):
        raise TooLongToCount(int(size[1]))
    if complaint.startswith(_NOT_UNICODE):
        raise invalid(f"The prompt holds a lone surrogate, which is not valid Unicode: {complaint}")


def _encode_for(caller: Caller, request: JsonObject) -> bytes:
    """Encode a request, with the caller's model if it names one."""
    if caller.model is None:
        return encode(request)
    return encode({"model": caller.model, **request})


def _with_short_ids(holder: Any) -> Any:
    """Copy a message or a call with the last nine characters of each id, as the chat route does."""
    if not isinstance(holder, dict):
        return holder
    # Beside a null content, /tokenize parses the calls into a form that Mistral rejects.
    copied = {key: value for key, value in holder.items() if value is not None}
    for key in "id", "tool_call_id":
        if isinstance(copied.get(key), str):
            copied[key] = copied[key][-9:]
    if isinstance(copied.get("tool_calls"), list):
        copied["tool_calls"] = [_with_short_ids(call) for call in copied["tool_calls"]]
    return copied


def _without_long_texts(request: JsonObject) -> tuple[JsonObject, list[str]]:
    """Give a request with only the opening of each long text, and the rest of each."""
    removed_texts = []

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shortened(item) for item in value]
        if not isinstance(value, str) or len(value) < _KEPT_CHARS or is_media(value):
            return value
        opening = next(_split(value, _KEPT_CHARS))
        removed_texts.append(value.removeprefix(opening))
        return opening

    return shortened(request), removed_texts


def _split(text: str, most_chars: int) -> Iterator[str]:
    """Give a text in pieces, each of which starts at a space where there is one."""
    start = 0
    while start < len(text):
        end = start + most_chars
        last_space = text.rfind(" ", start + 1, end)
        if end < len(text) and last_space > 0:
            end = last_space
        yield text[start:end]
        start = end
