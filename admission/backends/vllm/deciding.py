"""Ask vLLM how long a decision's prompts are, by sending it decisions with a stub (stubs.py)."""

import hashlib
import json
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from admission.apis.decisions import SYSTEM_ONE
from admission.backends.vllm.stubs import stub_of
from admission.core.errors import Code, Refusal, uncountable
from admission.core.facts import LASTING, Facts
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.counting.calls import CountingCalls
from admission.counting.prompts import Encode

_MOST_STUBS_KEPT = 16384
_QUESTION = {"type": "noul", "instructions": "Is it lit?"}
_LONGER_STATE = "a lamp stands lit in the hall of the house"
# These tell the styles of JSON apart by their number of tokens. One alone could match by chance.
_OBJECT_STATES = (
    [{"b": "lit.", "a": 1}, {"d": ["café", "日本"], "c": "on"}, {"f": {}, "e": None}, 1],
    [{"z": "on?", "y": True}, [[1, 2], [3, 4], [5, 6]], {"x": ["é"], "w": 0.5}, 1],
)
# The order of keys changes the count for only some values, and which those are varies by tokenizer.
_LAST_VALUES: tuple[object, ...] = ("", "on.", "(on)", [], [1], {"c": 1})


class JsonStyle(NamedTuple):
    """One way in which a state that is no string may be written into a prompt."""

    separators: tuple[str, str] | None = None
    indent: int | None = None
    sort_keys: bool = False
    ensure_ascii: bool = False

    def write(self, state: Any) -> str:
        return state if isinstance(state, str) else json.dumps(state, **self._asdict())


_LAYOUTS = ((None, None), ((",", ":"), None), (None, 2))
_JSON_STYLES = [
    JsonStyle(*layout, sort_keys, ensure_ascii)
    for layout, sort_keys, ensure_ascii in product(_LAYOUTS, (False, True), (False, True))
]


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int


class StubRunner:
    """Runs decisions whose state is a stub. It remembers each one's usage under a digest."""

    def __init__(self, calls: CountingCalls) -> None:
        self._calls = calls
        self._usages = Facts(most=_MOST_STUBS_KEPT, seconds=LASTING)

    async def usage(self, path: str, request: JsonObject, caller: Caller) -> Usage:
        """Give a decision's usage. It takes a forward pass unless the same one was sent before."""
        payload = encode(request)

        async def ask() -> Usage:
            caller.expansion_limit.spend(len(payload))
            return await self._run(path, payload, caller)

        return await self._usages.learn((path, hashlib.sha256(payload).digest()), ask)

    async def _run(self, path: str, payload: bytes, caller: Caller) -> Usage:
        answer = await self._calls.send(path, payload, caller)
        if answer.status == 501:
            raise Refusal(Code.NOT_FOUND, f"vLLM does not serve {path} for this model.")
        if answer.status == 404 and not answer.complaint:
            raise Refusal(Code.NOT_FOUND, f"This release of vLLM has no {path}.")
        if answer.status != 200:
            raise self._calls.blame(path, answer, caller)
        match answer.body.get("usage"):
            case {"input_tokens": int(input_tokens), "output_tokens": int(output_tokens)}:
                return Usage(input_tokens, output_tokens)
        raise self._calls.failed(path, "answered a decision with no usage")


@dataclass(frozen=True)
class Habits:
    """How one model's prompts are made, as a few tiny decisions have shown."""

    runner: StubRunner
    # Each question is a prompt that holds the state. Otherwise one prompt has all the questions.
    has_prompt_for_each_question: bool
    generates: bool
    # The likeliest style, and whether the test has singled it out.
    json_style: JsonStyle
    knows_json_style: bool


async def learn_habits(calls: CountingCalls, tokenize: Encode, caller: Caller) -> Habits:
    """Find a model's habits. It raises if vLLM serves no decisions for it."""
    runner = StubRunner(calls)

    async def usage_of(state: object, *names: str) -> Usage:
        request = {"state": state, "questions": dict.fromkeys(names, _QUESTION)}
        return await runner.usage(SYSTEM_ONE.name, request, caller)

    short = await usage_of("a", "first", "second")
    longer = await usage_of(_LONGER_STATE, "first", "second")
    growth = await tokens_beyond_the_stub(_LONGER_STATE, "a", tokenize)
    times_read = (longer.input_tokens - short.input_tokens) / growth
    if times_read not in (1, 2):
        raise uncountable("state", "vLLM's usage for this model does not follow the state's length")

    async def explains_the_usage(style: JsonStyle, state: object) -> bool:
        text = style.write(state)
        stub = stub_of(text).text
        of_the_stub = await usage_of(stub, "first")
        of_the_state = await usage_of(state, "first")
        growth = await tokens_beyond_the_stub(text, stub, tokenize)
        return of_the_stub.input_tokens + growth == of_the_state.input_tokens

    styles = _JSON_STYLES
    for state in _OBJECT_STATES:
        styles = [style for style in styles if await explains_the_usage(style, state)]
    for value in _LAST_VALUES:
        if len(styles) > 1:
            state = [{"b": value, "a": 1}, 1]
            styles = [style for style in styles if await explains_the_usage(style, state)]
    return Habits(
        runner,
        has_prompt_for_each_question=times_read == 2,
        generates=short.output_tokens > 0,
        json_style=styles[0] if styles else JsonStyle(),
        knows_json_style=len(styles) == 1,
    )


async def tokens_beyond_the_stub(state: str, stub: str, tokenize: Encode) -> int:
    """Give how many more tokens a prompt has with a state than with its stub."""
    # Some tokenizers treat a text's first word specially, and a state is never first in a prompt.
    of_the_state, of_the_stub = await tokenize([f"\n{state}", f"\n{stub}"])
    return len(of_the_state) - len(of_the_stub)
