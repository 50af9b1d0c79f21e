"""What vLLM does with a conversation that /tokenize cannot show.

The Messages API's count_tokens goes the whole way of a real chat. So each habit is found by
counting a tiny conversation both there and on /tokenize. Neither runs the model.
"""

from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Self

from admission.core.errors import Refusal
from admission.core.facts import Facts
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.counting.calls import TooLongToCount
from admission.counting.prompts import COUNT_TOKENS, Chat
from admission.counting.remote import RemoteTokenizer

_HI = {"role": "user", "content": "Hi"}
_TOOL = {"name": "add", "description": "Adds.", "input_schema": {"type": "object"}}
_WITH_A_LATER_SYSTEM_TURN = {
    "system": "Be brief.",
    "messages": [
        _HI,
        {"role": "assistant", "content": "Hello."},
        {"role": "system", "content": " Be kind to all."},
        _HI,
    ],
}


class ToolChoice(NamedTuple):
    """A request's choice of tools, in the words of the Messages API."""

    type: str
    one_at_a_time: bool

    @classmethod
    def of(cls, body: JsonObject) -> Self:
        """Read the choice in a request to any of the three APIs."""
        choice = body.get("tool_choice") or "auto"
        one_at_a_time = body.get("parallel_tool_calls") is False
        if isinstance(choice, dict):
            one_at_a_time |= choice.get("disable_parallel_tool_use") is True
            choice = choice.get("type")
        if choice == "required":
            return cls("any", one_at_a_time)
        return cls(choice if choice in ("auto", "any", "none") else "tool", one_at_a_time)


class Effect(Enum):
    """What a choice of tools does to a prompt."""

    NOTHING = auto()
    # As under --exclude-tools-when-tool-choice-none.
    DROPS_THE_TOOLS = auto()
    # The renderer prints something for it, or the server would not say.
    UNKNOWN = auto()


class Habits:
    """Measures the habits of one server."""

    def __init__(self, remote: RemoteTokenizer, facts: Facts, first_model: str | None) -> None:
        self._first_model = first_model
        self._remote = remote
        self._facts = facts

    def known_effect(self, choice: ToolChoice) -> Effect | None:
        effect: Effect | None = self._facts.get(choice)
        return effect

    async def effect(self, choice: ToolChoice, caller: Caller) -> Effect:
        """Find what a choice of tools does."""
        return await self._facts.learn(choice, partial(self._ask_effect, choice, caller))

    @property
    def last_kept_system_turns(self) -> bool:
        return bool(self._facts.get("system turns") == "kept")

    async def keeps_system_turns(self, caller: Caller) -> bool:
        """Find whether a later system turn in the Messages API stays where it stands."""
        ask = partial(self._ask_about_system_turns, caller)
        return await self._facts.learn("system turns", ask) == "kept"

    async def _ask_effect(self, choice: ToolChoice, caller: Caller) -> Effect:
        tool_choice = {
            "type": choice.type,
            "name": _TOOL["name"],
            "disable_parallel_tool_use": choice.one_at_a_time,
        }
        chat = Chat({"messages": [_HI], "tools": [_TOOL], "tool_choice": tool_choice}, COUNT_TOKENS)
        as_it_runs = await self._length(chat, caller)
        if as_it_runs is None:
            return Effect.NOTHING if choice.type == "auto" else Effect.UNKNOWN
        if as_it_runs == await self._length(chat.for_tokenize(), caller):
            return Effect.NOTHING
        without_tools = await self._length(Chat({"messages": [_HI]}), caller)
        if choice.type == "none" and as_it_runs == without_tools:
            return Effect.DROPS_THE_TOOLS
        return Effect.UNKNOWN

    async def _ask_about_system_turns(self, caller: Caller) -> str:
        chat = Chat(_WITH_A_LATER_SYSTEM_TURN, COUNT_TOKENS)
        as_it_runs = await self._length(chat, caller)
        if as_it_runs is None or as_it_runs == await self._length(chat.for_tokenize(), caller):
            return "merged"
        return "kept"

    async def _length(self, chat: Chat, caller: Caller) -> int | None:
        """Count a chat of the proxy's own. It gives None if the server will not."""
        # The Messages API wants a model's name, which a chat may leave out.
        tester = replace(caller.for_a_test(), model=caller.model or self._first_model)
        try:
            return await self._remote.length(self._remote.query(chat, tester), tester)
        except TooLongToCount:
            return None
        except Refusal as refusal:
            if not refusal.blames_client or refusal.server_status in (401, 403, 404):
                raise  # that says nothing of the server's habits, so it must not be remembered
            return None
