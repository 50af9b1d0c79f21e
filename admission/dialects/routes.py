"""The route table: a path is matched as the server behind will match it, or more widely."""

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import unquote

from admission.dialects import chat, completions, decisions, envelopes, messages, pooling, responses
from admission.dialects.job import Job
from admission.errors import BadSetting, Code, Refusal
from admission.jsonbody import JsonObject
from admission.vendor.shim import Decision, Shim


class Target(Enum):
    UPSTREAM = auto()
    VLLM = auto()


@dataclass(frozen=True, kw_only=True)
class Route:
    """Forwarded uncounted, unless a subclass says otherwise."""

    # One of a fixed few, so that it can label a metric.
    name: str
    target: Target = Target.VLLM
    envelope: envelopes.Envelope = envelopes.openai
    invalid_status: int = 400


@dataclass(frozen=True, kw_only=True)
class VllmRoute(Route):
    read: Callable[[JsonObject], Job]


@dataclass(frozen=True, kw_only=True)
class DecisionRoute(Route):
    read: Callable[[bytes, str, Shim], Decision] = decisions.read_system_one
    target: Target = Target.UPSTREAM
    envelope: envelopes.Envelope = envelopes.system_one
    invalid_status: int = 422


@dataclass(frozen=True, kw_only=True)
class UnguardedRoute(Route):
    name: str = "unguarded"
    hint: str = ""

    def refusal(self, path: str) -> Refusal:
        return Refusal(
            Code.ROUTE_NOT_GUARDED,
            "The proxy does not count what is sent to this route, so the server could trim it "
            f"unseen. {self.hint}To forward it all the same, start the proxy with "
            f"--pass {path[:200]}",
        )


SYSTEM_ONE = DecisionRoute(name="/v1/systemone")
OPENAI_DECISIONS = DecisionRoute(
    name="/v1/decisions", read=decisions.read_openai, envelope=envelopes.openai
)
DECISION_ROUTES = (SYSTEM_ONE, DecisionRoute(name="/api/alpha/decisions"), OPENAI_DECISIONS)
VLLM_ROUTES = (
    VllmRoute(name="/v1/chat/completions", read=chat.read),
    VllmRoute(name="/v1/chat/completions/batch", read=chat.read_batch),
    VllmRoute(name="/v1/completions", read=completions.read),
    VllmRoute(name="/v1/responses", read=responses.read),
    VllmRoute(name="/v1/messages", read=messages.read, envelope=envelopes.anthropic),
    VllmRoute(name="/v1/embeddings", read=pooling.read),
    VllmRoute(name="/pooling", read=pooling.read),
    VllmRoute(name="/classify", read=pooling.read),
)
_PLAINLY_SPELLED = {route.name: route for route in VLLM_ROUTES}
# These run no prompt.
_HELPER_ROUTES = (
    Route(name="/tokenize"),
    Route(name="/detokenize"),
    Route(name="/v1/messages/count_tokens", envelope=envelopes.anthropic),
)
_STORED_RESPONSE = Route(name="/v1/responses/{id}")
_PASSED = Route(name="passed")
OTHER = Route(name="other", target=Target.UPSTREAM)

# The ends of paths that run a prompt which nothing can count.
_UNGUARDED = (
    "/invocations",
    "/generative_scoring",
    "/score",
    "/rerank",
    "/v2/embed",
    "/v2/chat",
    "/inference/v1/generate",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/realtime",
    ":predict",
    ":explain",
    "/infer",
)


class Router:
    def __init__(self, *, has_shim: bool, passed: Iterable[str] = (), strict: bool = False) -> None:
        self._has_shim = has_shim
        self._strict = strict
        self._passed: set[str] = set()
        for path in passed:
            if isinstance(self.match("POST", path), VllmRoute | DecisionRoute):
                raise BadSetting(f"--pass: {path} is a counted route, and cannot be passed")
            self._passed.add(unquote(path).rstrip("/"))

    def match(self, method: str, raw_path: str) -> Route:
        if method == "POST" and raw_path in _PLAINLY_SPELLED:
            return _PLAINLY_SPELLED[raw_path]
        decoded = unquote(raw_path)
        # Wider than vLLM, which would answer 404 to most of what this folds together.
        path = posixpath.normpath(decoded.rstrip())
        if method != "POST":
            return _STORED_RESPONSE if "/v1/responses/" in path else OTHER
        decision = decision_route(raw_path)
        if decision and self._has_shim:
            return decision
        for counted in VLLM_ROUTES:
            if path.endswith(counted.name):
                return counted
        if decoded.rstrip("/") in self._passed:
            return _PASSED
        # vLLM has decision routes of its own.
        decision = decision or next((r for r in DECISION_ROUTES if path.endswith(r.name)), None)
        if decision:
            hint = "" if self._has_shim else "Decisions are counted with --shim. "
            return UnguardedRoute(envelope=decision.envelope, target=Target.UPSTREAM, hint=hint)
        if path.endswith(_UNGUARDED):
            return UnguardedRoute()
        route = _uncounted_post(path)
        return (
            UnguardedRoute(target=route.target, envelope=route.envelope) if self._strict else route
        )


def decision_route(raw_path: str) -> DecisionRoute | None:
    # The shim tests the undecoded path's start, after http.server has folded leading slashes.
    path = "/" + raw_path.lstrip("/")
    return next((route for route in DECISION_ROUTES if path.startswith(route.name)), None)


def _uncounted_post(path: str) -> Route:
    if "/v1/responses/" in path and path.endswith("/cancel"):
        return _STORED_RESPONSE
    return next((route for route in _HELPER_ROUTES if path.endswith(route.name)), OTHER)
