"""Ollama: how it is recognised, its routes, and the releases that can be guarded."""

from dataclasses import replace
from functools import partial
from typing import NoReturn

from admission.apis import common, envelopes
from admission.backends.ollama import anthropic, native, openai
from admission.backends.ollama.fields import parse
from admission.backends.ollama.models import Models
from admission.backends.ollama.native import Native
from admission.backends.ollama.preflight import Preflight
from admission.backends.ollama.rendering import show
from admission.backends.probe import Kind, Look, untested, version_in
from admission.core.errors import uncountable
from admission.core.job import Caller, Job, Read
from admission.core.jsonbody import JsonObject
from admission.core.server import Api, Cuts, Endpoint, Identity, Pass, PendingCount, Server
from admission.core.states import Unwell
from admission.counting.calls import CountingCalls

Version = tuple[int, ...]

# Before this, `truncate: false` is ignored, and a preflight gives the count after the cut.
_OLDEST = (0, 12, 6)
_NEWEST_TESTED = (0, 32)
# Before this, /v1/responses and /v1/messages make another chat than the one that is counted.
_SAME_TRANSLATIONS_FROM = (0, 23, 4)

CHAT = Api(
    "/api/chat",
    envelopes.plain,
    content=("messages", "tools"),
    answer=("done",),
    usage_key="prompt_eval_count",
    error_event=envelopes.line_event,
    sample={"messages": [{"role": "user", "content": "Hi"}], "options": {"num_predict": 1}}
    | {"stream": False},
)
GENERATE = replace(CHAT, name="/api/generate", content=("system", "prompt", "suffix"), sample=None)
EMBED = replace(
    CHAT, name="/api/embed", content=("input",), answer=("embeddings",), sample={"input": "Hi"}
)
OLD_EMBED = replace(GENERATE, name="/api/embeddings", content=("prompt",), answer=("embedding",))
_OPENAI_CHAT = replace(common.CHAT, content=CHAT.content)
_SHOW = Api("/api/show", envelopes.plain, runs_prompts=False)
_PULL = replace(_SHOW, name="/api/pull", manages_by=common.WRITING_METHODS)
# These run no prompt, so they go on even where the release cannot be guarded.
_PASSED = (
    _SHOW,
    replace(_SHOW, name="/api/me"),
    replace(_SHOW, name="/api/experimental/web_search"),
    replace(_SHOW, name="/api/experimental/web_fetch"),
    _PULL,
    replace(_PULL, name="/api/push"),
    replace(_PULL, name="/api/create"),
    replace(_PULL, name="/api/copy"),
    replace(_PULL, name="/api/delete"),
    replace(_PULL, name="/api/signout"),
    replace(_PULL, name="/api/blobs", patterns=("/api/blobs/sha256*",), uploads=True),
)


async def _signature(look: Look) -> Version | None:
    return version_in((await look.get("/api/version")).body.get("version")) or None


async def _table(look: Look, identity: Identity) -> Server | Unwell | None:
    async def find_models() -> Models | None:
        # Servers that only imitate Ollama's routes have this one.
        is_imitation = (await look.first_health()).status != 404
        return None if is_imitation else Models(calls, look.site, version)

    def count(job: Job[Native], caller: Caller) -> PendingCount:
        assert models
        return Preflight(models, job, caller).tally()

    def endpoint(api: Api, read: Read[Native], cuts: Cuts) -> Endpoint[Native]:
        too_old = api in (common.RESPONSES, common.MESSAGES) and version < _SAME_TRANSLATIONS_FROM
        shown = partial(show, models) if models and cuts is generates else None
        return Endpoint(
            api, identity, parse, partial(_too_old, api) if too_old else read, count, shown, cuts
        )

    calls, version = CountingCalls(look.site.client, look.origin), await _signature(look) or ()
    if not (models := await identity.kept.learn("models", find_models)):
        return None
    generates, newer = Cuts.UNASKED | Cuts.BY_SLIDING, untested("Ollama", _dotted(_NEWEST_TESTED))
    server = KIND.server(
        identity,
        dict.fromkeys(await look.model_lengths()),
        endpoint(CHAT, native.read_chat, generates),
        endpoint(GENERATE, native.read_generate, generates),
        endpoint(EMBED, native.read_embed, Cuts.UNASKED),
        endpoint(OLD_EMBED, native.read_old_embed, Cuts.UNASKED),
        endpoint(_OPENAI_CHAT, openai.read_chat, generates),
        endpoint(common.COMPLETIONS, openai.read_completion, generates),
        endpoint(common.EMBEDDINGS, openai.read_embeddings, Cuts.UNASKED),
        endpoint(common.RESPONSES, partial(openai.read_responses, version=version), generates),
        endpoint(common.MESSAGES, anthropic.read, generates),
        common.COUNT_TOKENS,  # Ollama has no such route, and its 404 tells a client to do without
        *map(Pass, _PASSED),
        judges_host=True,
        length_of=models.length_of,
        diagnoses=(newer,) if version[:2] > _NEWEST_TESTED else (),
    )
    reason = _why_unguardable(version)
    return Unwell(server, reason, spared=_PASSED) if reason else server


def _too_old(api: Api, body: JsonObject) -> NoReturn:
    raise uncountable(
        api.name, f"that route is counted from Ollama {_dotted(_SAME_TRANSLATIONS_FROM)}"
    )


def _why_unguardable(version: Version) -> str | None:
    if version < _OLDEST:
        return (
            f"Ollama {_dotted(version)} ignores `truncate`, so what it cuts cannot be seen; "
            f"upgrade it to {_dotted(_OLDEST)} or later"
        )
    if version == (0, 30, 0):
        return "Ollama 0.30.0 leaves cached tokens out of its counts; use any other release"
    return None


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


KIND = Kind(
    "ollama",
    "Ollama",
    apis=(
        *(CHAT, GENERATE, EMBED, OLD_EMBED, _OPENAI_CHAT, common.COMPLETIONS, common.EMBEDDINGS),
        *(common.RESPONSES, common.MESSAGES, *_PASSED),
    ),
    closed=("/v1/images/generations", "/v1/images/edits", "/v1/audio/transcriptions"),
    signature=_signature,
    table=_table,
)
