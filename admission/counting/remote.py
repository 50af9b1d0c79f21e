"""Counting by vLLM itself, which is the authority."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeGuard, TypeVar

from admission.client import Answer, Client
from admission.counting.callorder import PROBE, put_names_first
from admission.counting.prompts import Caller, Chat, Text
from admission.errors import Code, Refusal, not_ready, uncountable
from admission.jsonbody import JsonObject, utf8

Item = TypeVar("Item")
Result = TypeVar("Result")

# vLLM tokenizes on one thread, so more calls at once would only queue there.
_CALLS_AT_ONCE = 8
_CHECK_SECONDS = 20
_TOKENIZE_LIMIT = re.compile(r"maximum context length is (\d+) tokens")


class TooLongToCount(Exception):
    """vLLM would not even count the prompt."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class RemoteTokenizer:
    def __init__(self, client: Client, origin: str) -> None:
        self._client = client
        self._origin = origin
        # From the latest reply, so it shows a restart before the next poll does.
        self.model_len: int | None = None
        self._template_prints_calls: bool | None = None

    async def check(self) -> None:
        """Raise unless a count can be had now: `not_ready` only if there is no such route."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await self.ids(Text("ready", add_special_tokens=False), Caller())
        except TimeoutError:
            raise self._failed("/tokenize", f"was silent for {_CHECK_SECONDS} s") from None

    async def ids(self, prompt: Text | Chat, caller: Caller) -> list[int]:
        if isinstance(prompt, Text):
            request = {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
        else:
            request = prompt.request
        reply = await self._ask("/tokenize", request, caller)
        tokens, model_len = reply.get("tokens"), reply.get("max_model_len")
        if not _are_ids(tokens) or reply.get("count", len(tokens)) != len(tokens):
            raise self._failed("/tokenize", "answered with no list of tokens")
        if isinstance(model_len, int) and model_len > 0:
            self.model_len = model_len
        return tokens

    async def ids_of_each(self, prompts: Sequence[Text], caller: Caller) -> list[list[int]]:
        return await _map_bounded(lambda prompt: self.ids(prompt, caller), prompts)

    async def lengths(self, prompts: Sequence[Text | Chat], caller: Caller) -> list[int]:
        return await _map_bounded(lambda prompt: self._length(prompt, caller), prompts)

    async def _length(self, prompt: Text | Chat, caller: Caller) -> int:
        if isinstance(prompt, Chat) and prompt.route != "/tokenize":
            return await self._messages_length(prompt, caller)
        ids = await self.ids(prompt, caller)
        if isinstance(prompt, Chat) and prompt.names_first and await self._prints_calls(caller):
            text = await self._text(ids, caller)
            texts = [Text(one, add_special_tokens=False) for one in (put_names_first(text), text)]
            reordered, as_rendered = await self.lengths(texts, caller)
            return len(ids) + reordered - as_rendered
        return len(ids)

    async def _messages_length(self, prompt: Chat, caller: Caller) -> int:
        try:
            length = (await self._ask(prompt.route, prompt.request, caller)).get("input_tokens")
        except Refusal as refusal:
            if refusal.code is not Code.UNCOUNTABLE:
                raise
            # `vllm launch render`, which lets `check` run with no GPU, has only this route. It
            # wants an output limit, above any thinking budget.
            request = {**prompt.request, "max_tokens": self.model_len}
            ids = (await self._ask("/v1/messages/render", request, caller)).get("token_ids")
            length = len(ids) if _are_ids(ids) else None
        if not isinstance(length, int) or length < 0:
            raise self._failed(prompt.route, "answered with no count")
        return length

    async def _prints_calls(self, caller: Caller) -> bool:
        if self._template_prints_calls is None:
            try:
                text = await self._text(await self.ids(PROBE, caller), caller)
            except Refusal:
                return True  # unknown, and the longer way is right for any template
            self._template_prints_calls = put_names_first(text) != text
        return self._template_prints_calls

    async def _text(self, ids: list[int], caller: Caller) -> str:
        text = (await self._ask("/detokenize", {"tokens": ids}, caller)).get("prompt")
        if not isinstance(text, str):
            raise self._failed("/detokenize", "answered with no text")
        return text

    async def _ask(self, route: str, request: JsonObject, caller: Caller) -> JsonObject:
        named = request if caller.model is None else {"model": caller.model, **request}
        payload = utf8(json.dumps(named, ensure_ascii=False))
        # Counting changes nothing, so a connection that broke is worth a second try.
        for _ in range(2):
            try:
                answer = await self._client.call(
                    self._origin + route, payload, headers=caller.headers
                )
            except Refusal as refusal:
                if refusal.code is Code.UPSTREAM_TIMEOUT:
                    raise
                why = refusal.message
            else:
                if answer.status == 200:
                    return answer.body
                raise self._explain(route, answer, caller)
        raise Refusal(Code.COUNT_FAILED, f"could not count the prompt: {why}")

    def _explain(self, route: str, answer: Answer, caller: Caller) -> Exception:
        error = answer.body.get("error") or answer.body.get("message")
        said = str(error.get("message") if isinstance(error, dict) else error or "")
        if answer.status in (404, 405) and not error:
            if route == "/tokenize":
                return not_ready(
                    f"{self._origin} has no /tokenize; "
                    "pass --tokenizer with the model's hub name or folder"
                )
            return uncountable("messages", f"the server has no {route}")
        if answer.status == 400 and (limit := _TOKENIZE_LIMIT.search(said[:100])):
            return TooLongToCount(int(limit[1]) + 1)
        if answer.status in (401, 403) and (self._client.credentials or not caller.brings_key):
            return self._failed(route, f"answered {answer.status}; check --upstream-api-key")
        if 400 <= answer.status < 500:
            return Refusal(
                Code.INVALID_REQUEST,
                said or f"vLLM answered {answer.status} when asked to count the prompt.",
                server_status=answer.status,
                server_body=answer.body if isinstance(error, dict) else None,
            )
        return self._failed(route, f"answered {answer.status}")

    def _failed(self, route: str, how: str) -> Refusal:
        return Refusal(
            Code.COUNT_FAILED, f"could not count the prompt: {self._origin}{route} {how}"
        )


def _are_ids(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and set(map(type, value)) <= {int}


async def _map_bounded(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
) -> list[Result]:
    if len(items) == 1:
        return [await work(items[0])]
    slots = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def in_turn(item: Item) -> Result:
        async with slots:
            return await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_turn(item)) for item in items]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
