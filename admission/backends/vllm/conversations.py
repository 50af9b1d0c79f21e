"""vLLM's three APIs for a conversation: chat, Responses and Messages.

A request is counted in one of two ways:

    By its own route   /render, where that is on, and count_tokens for Messages. That is exact.
    By a copy          The proxy restates it as a chat, for /tokenize or the local tokenizer. That
                       is exact only where it has been shown to be (see core/doubt.py).

The route is asked unless the copy is both sure and far quicker, as it is with --tokenizer.
"""

import json
from dataclasses import dataclass, replace
from functools import partial

from admission.apis.common import CHAT, MESSAGES, RESPONSES
from admission.apis.fields import is_sampling
from admission.apis.reading import in_the_form_of
from admission.backends.vllm.habits import Effect, Habits, ToolChoice
from admission.backends.vllm.releases import Release
from admission.backends.vllm.rendering import NoSuchRoute, RenderRoute
from admission.backends.vllmstyle import Shared
from admission.core.api import Api
from admission.core.count import LOOSE, Basis, Count, Slack
from admission.core.doubt import Doubt
from admission.core.endpoint import Endpoint, Measurement, PendingCount
from admission.core.errors import Refusal
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED
from admission.counting.bound import may_be_huge
from admission.counting.calls import TooLongToCount
from admission.counting.forms import form_of_request, is_plain
from admission.counting.prompts import TOKENIZE, Chat, certain_text
from admission.counting.readers import chat, messages, responses
from admission.counting.readers.fields import check_fields
from admission.counting.servercounter import ServerCounter
from admission.runtime import workers

# A translation that has drifted is taken to differ by this much for each message and each tool,
# and as much again for the request as a whole.
_DRIFT_TOKENS = 32
_HARMONY_FIELDS = ("tools", "reasoning_effort")
_HARMONY_MESSAGE_FIELDS = ("role", "content", "reasoning", "tool_calls", "tool_call_id")


@dataclass(frozen=True, slots=True)
class Conversation:
    """A client's request, and the proxy's copy of what vLLM makes of it."""

    body: JsonObject
    # It is None if some part of the request has no rule, so that only /render can count it.
    copy: Chat | None
    # Set if the copy is not sure.
    slack: Slack | None = None


class ConversationEndpoint(Endpoint[Conversation]):
    """What the three APIs share."""

    def __init__(self, api: Api, shared: Shared, counter: ServerCounter, release: Release) -> None:
        super().__init__(api, shared.identity, shared.cuts)
        self._site = shared.site
        self._tokenizing = shared.tokenizing
        self._counter = counter
        self._release = release
        self._render = RenderRoute(api, shared.identity, counter.remote)
        self._habits = Habits(counter.remote, shared.identity.facts, shared.first_model)

    async def prepare(self, caller: Caller) -> None:
        await self._render.look_for(caller)

    def read(self, body: JsonObject) -> Job[Conversation]:
        check_fields(body, self._site.settings.logits_processor_pattern)
        return self._read(body)

    def _read(self, body: JsonObject) -> Job[Conversation]:
        raise NotImplementedError

    def count(self, job: Job[Conversation], caller: Caller) -> PendingCount:
        (conversation,) = job.prompts
        copy = conversation.copy
        if copy and not self._is_for_the_route(conversation, copy, caller):
            return self._count_copy(conversation, copy, caller)
        payload = self._render.payload(conversation.body)
        return PendingCount(len(payload), partial(self._count_by_rendering, payload, caller))

    async def show(self, job: Job[Conversation], caller: Caller) -> str:
        (conversation,) = job.prompts
        copy = conversation.copy
        if copy is None or (conversation.slack and self._render.is_on):
            try:
                ids = await self._render.ids(self._render.payload(conversation.body), caller)
                return await self._counter.remote.text(ids, caller)
            except NoSuchRoute:
                return await self.show(self._read(conversation.body), caller)
            except Refusal as refusal:
                # A skeleton's images are markers, which the route rejects, and the copy can show.
                if copy is None or not refusal.blames_client:
                    raise
        return await self._show_copy(conversation, copy, caller)

    async def _show_copy(self, conversation: Conversation, copy: Chat, caller: Caller) -> str:
        return await self._tokenizing.show([copy], caller)

    @property
    def _copies_are_sure(self) -> bool:
        is_disproved = self.api.name in self.identity.confirmations.disproved_apis
        return self._release.is_shown and not is_disproved

    def _is_for_the_route(self, conversation: Conversation, copy: Chat, caller: Caller) -> bool:
        """Whether /render is to count a request that has a copy."""
        if not self._render.is_on or copy.route != TOKENIZE:
            return False
        if conversation.slack is None and self._counter.counts_locally(caller):
            return False
        # Only the copy can be refused from its opening, with no need to tokenize all of it.
        limit = caller.count_limit
        return not (may_be_huge(caller.size, limit) and may_be_huge(len(certain_text(copy)), limit))

    async def _count_by_rendering(self, payload: bytes, caller: Caller) -> Measurement:
        at_least = 0
        try:
            count = Count.of([len(await self._render.ids(payload, caller))], Basis.SERVER)
            return Measurement(count, self._tokenizing.window_of(caller.model))
        except TooLongToCount as stopped:
            at_least = stopped.at_least  # it stops at the context length, and the copy goes on
        except NoSuchRoute:
            pass

        count_copy = partial(self._count_copy_of, payload, caller)
        if pending := await workers.run(len(payload), count_copy):
            measurement = await pending.finish()
            if measurement.count.longest >= at_least:
                return measurement
        return Measurement(Count.lower_bound(at_least), self._tokenizing.window_of(caller.model))

    def _count_copy_of(self, payload: bytes, caller: Caller) -> PendingCount | None:
        (conversation,) = self._read(json.loads(payload)).prompts
        if conversation.copy is None:
            return None
        return self._count_copy(conversation, conversation.copy, caller)

    def _count_copy(self, conversation: Conversation, copy: Chat, caller: Caller) -> PendingCount:
        """Count the copy. /tokenize takes no `tool_choice`, so what that does is found apart."""
        choice = None
        effect: Effect | None = Effect.NOTHING
        if copy.route == TOKENIZE and copy.request.get("tools"):
            choice = ToolChoice.of(conversation.body)
            effect = self._habits.known_effect(choice)
        if effect is Effect.DROPS_THE_TOOLS:
            copy = _without_tools(copy)
        pending = self._tokenizing.count([copy], caller)
        if conversation.slack is None and effect in (Effect.NOTHING, Effect.DROPS_THE_TOOLS):
            return pending

        # The body is gone by the time the effect is known, so each outcome is got ready now.
        without_tools = pending
        if effect is None and choice and choice.type == "none":
            without_tools = self._tokenizing.count([_without_tools(copy)], caller)
        form = self.api.name, self._release, form_of_request(conversation.body)
        slack = conversation.slack
        slack_for_the_choice = _widened(slack, _drift_of(copy))

        async def finish() -> Measurement:
            found = await self._habits.effect(choice, caller) if choice else Effect.NOTHING
            chosen = without_tools if found is Effect.DROPS_THE_TOOLS else pending
            measurement = await chosen.finish()
            if found is Effect.UNKNOWN:
                return replace(measurement, doubt=Doubt(form, slack_for_the_choice))
            return replace(measurement, doubt=Doubt(form, slack) if slack else None)

        copies = 1 if without_tools is pending else 2
        return PendingCount(copies * pending.weight, finish)


class ChatEndpoint(ConversationEndpoint):
    """/v1/chat/completions. Its copy is the same chat, with only the fields that /tokenize has."""

    def __init__(self, shared: Shared, counter: ServerCounter, release: Release) -> None:
        super().__init__(CHAT, shared, counter, release)

    def _read(self, body: JsonObject) -> Job[Conversation]:
        job = chat.read(body)
        (copy,) = job.prompts
        if self._release.is_harmony:
            copy = _for_harmony(copy)
        slack = None
        if self._release.miscounts_chat(copy.request):
            slack = LOOSE
        elif not self._copies_are_sure and not self._loses_nothing(body, copy):
            slack = _drift_of(copy)
        return job.with_prompts([Conversation(body, copy, slack)])

    def _loses_nothing(self, body: JsonObject, copy: Chat) -> bool:
        """Whether /tokenize gets all of a chat as it came, and so is the server's own count."""
        left_out = [name for name in body if name not in copy.request and name != "model"]
        return self._release.shows_prompts and is_plain(copy) and all(map(is_sampling, left_out))


class ResponsesEndpoint(ConversationEndpoint):
    """/v1/responses."""

    def __init__(self, shared: Shared, counter: ServerCounter, release: Release) -> None:
        super().__init__(RESPONSES, shared, counter, release)

    def _read(self, body: JsonObject) -> Job[Conversation]:
        support = self._release.responses_support()
        job = responses.read_all_but_the_prompt(body, support)
        try:
            copy, slack = responses.restate(body, support)
        except Refusal:
            if not self._render.is_on:
                raise
            return job.with_prompts([Conversation(body, None)])
        if self._release.miscounts_responses(copy.request):
            slack = LOOSE
        elif not self._copies_are_sure:
            slack = _widened(slack, _drift_of(copy))
        return job.with_prompts([Conversation(body, copy, slack)])


class MessagesEndpoint(ConversationEndpoint):
    """/v1/messages. count_tokens is its own route, so a copy counts only where that must not."""

    def __init__(self, shared: Shared, counter: ServerCounter, release: Release) -> None:
        super().__init__(MESSAGES, shared, counter, release)

    async def _show_copy(self, conversation: Conversation, copy: Chat, caller: Caller) -> str:
        (copy,) = messages.read(conversation.body).prompts
        if self._release.is_harmony:
            copy = _without(copy, "thinking")  # it cannot be switched off, and changes no text
        if any(turn.get("role") == "system" for turn in copy.request["messages"]):
            copy = replace(copy, keeps_system_turns=await self._habits.keeps_system_turns(caller))
        return await self._tokenizing.show([copy], caller)

    def _read(self, body: JsonObject) -> Job[Conversation]:
        job = messages.read(body)
        copy = replace(job.prompts[0], keeps_system_turns=self._habits.last_kept_system_turns)
        slack = LOOSE if self._release.miscounts_messages(copy.request) else None
        if messages.has_image(copy.request) and not self._release.counts_images_in_messages:
            # A template may print a whole tool where the copy has only a reference's name.
            slack = _drift_of(copy)._replace(above=UNLIMITED)
            with in_the_form_of("Messages", "messages"):
                copy = copy.for_tokenize()
        return job.with_prompts([Conversation(body, copy, slack)])


def _for_harmony(copy: Chat) -> Chat:
    """Keep only what gpt-oss's renderer reads. Its /tokenize stumbles over some of the rest."""
    request = {name: value for name, value in copy.request.items() if name in _HARMONY_FIELDS}
    request["messages"] = [
        {name: value for name, value in message.items() if name in _HARMONY_MESSAGE_FIELDS}
        for message in copy.request["messages"]
    ]
    return Chat(request)


def _without_tools(copy: Chat) -> Chat:
    return _without(copy, "tools")


def _without(copy: Chat, field: str) -> Chat:
    request = {name: value for name, value in copy.request.items() if name != field}
    return replace(copy, request=request)


def _drift_of(copy: Chat) -> Slack:
    parts = 1 + len(copy.request["messages"]) + len(copy.request.get("tools") or [])
    return Slack(below=parts * _DRIFT_TOKENS, above=parts * _DRIFT_TOKENS)


def _widened(slack: Slack | None, more: Slack) -> Slack:
    if slack is None:
        return more
    return slack._replace(below=slack.below + more.below, above=slack.above + more.above)
