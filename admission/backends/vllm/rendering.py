"""vLLM's /render routes, which give the very tokens that a request would run.

`vllm launch render` has them, and `vllm serve` has them with --enable-scale-out.
"""

from enum import Enum, auto
from functools import partial

from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.counting.calls import are_ids
from admission.counting.remote import RemoteTokenizer, raise_if_known

# The routes are switched on together, so the oldest stands for all.
_PATH_TO_TRY = "/v1/chat/completions/render"
_TINY_CHAT = encode({"messages": [{"role": "user", "content": "Hi"}]})
_STATUSES_OF_NO_ROUTE = (200, 403, 404, 405, 501)
# The route would cut the prompt for these, or reject the request for its output limit, which the
# proxy judges itself.
_NOT_FOR_RENDERING = (
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "min_tokens",
    "truncate_prompt_tokens",
    "truncation",
    "truncation_side",
    "use_beam_search",
)


class NoSuchRoute(Exception):
    """This release lacks the route for one API, or the server has been restarted without it."""


class _Presence(Enum):
    ON = auto()
    OFF = auto()


class RenderRoute:
    """The /render route of one API."""

    def __init__(self, api: Api, identity: Identity, remote: RemoteTokenizer) -> None:
        self._path = f"{api.name}/render"
        self._needs_a_limit = api.name == "/v1/messages"
        self._kept = identity.kept
        self._remote = remote

    @property
    def is_on(self) -> bool:
        """It is false until `look_for` has found the route."""
        is_gone = self._kept.get(("gone", self._path))
        return self._kept.get("render") is _Presence.ON and not is_gone

    async def look_for(self, caller: Caller) -> None:
        """Find out whether the server has the route, unless that is known."""
        await self._kept.learn("render", partial(self._try_it, caller.for_a_test()))

    def payload(self, body: JsonObject) -> bytes:
        """Make the call that renders a request."""
        request = {name: value for name, value in body.items() if name not in _NOT_FOR_RENDERING}
        request["mm_payload"] = "none"  # or the reply would hold each image's tensors
        if self._needs_a_limit:
            # It must be above any thinking budget.
            request["max_tokens"] = self._remote.model_lens.get("", 1)
        return encode(request)

    async def ids(self, payload: bytes, caller: Caller) -> list[int]:
        """Give a request's tokens. It raises TooLongToCount above the context length."""
        calls = self._remote.calls
        answer = await calls.send(self._path, payload, caller)
        ids = answer.body.get("token_ids")
        if answer.status == 200 and are_ids(ids):
            return ids
        names_a_missing_model = answer.status == 404 and bool(answer.complaint)
        if answer.status in _STATUSES_OF_NO_ROUTE and not names_a_missing_model:
            self._kept.put(("gone", self._path), True)
            raise NoSuchRoute
        if answer.status == 400:
            raise_if_known(answer.complaint)
        raise calls.blame(self._path, answer, caller)

    async def _try_it(self, caller: Caller) -> _Presence | None:
        """It gives None for an answer that shows nothing, such as a 401, so as to try again."""
        answer = await self._remote.calls.send(_PATH_TO_TRY, _TINY_CHAT, caller)
        if answer.status == 200 and are_ids(answer.body.get("token_ids")):
            return _Presence.ON
        return _Presence.OFF if answer.status in _STATUSES_OF_NO_ROUTE else None
