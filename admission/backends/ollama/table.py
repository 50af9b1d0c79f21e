"""Ollama: how it is recognised, its routes, and the releases that can be guarded."""

from dataclasses import replace
from functools import partial
from typing import NoReturn

from admission.apis import common, envelopes
from admission.backends.copies import in_doubt
from admission.backends.ollama import anthropic, native, openai, responses
from admission.backends.ollama.endpoint import OllamaEndpoint
from admission.backends.ollama.models import Models
from admission.backends.ollama.native import Native
from admission.backends.probe import Kind, Look, Version, dotted, untested, version_in
from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.errors import uncountable
from admission.core.job import Reader
from admission.core.jsonbody import JsonObject
from admission.core.server import Pass, Server
from admission.core.states import Unwell
from admission.counting.calls import CountingCalls

# Before this, `truncate: false` is ignored, and a preflight gives the count after the cut.
_OLDEST = (0, 12, 6)
_NEWEST_TESTED = (0, 32)
# Before this, /v1/responses and /v1/messages make another chat than the one that is counted.
_SAME_TRANSLATIONS_FROM = (0, 23, 4)
# The release on which `make test-drift` has shown the copies of its translations right.
_SHOWN = (0, 24, 0)

CHAT = Api(
    "/api/chat",
    envelopes.plain,
    text_fields=("messages", "tools"),
    answer_keys=("done",),
    usage_key="prompt_eval_count",
    error_event=envelopes.line_event,
    sample={
        "messages": [{"role": "user", "content": "Hi"}],
        "options": {"num_predict": 1},
        "stream": False,
    },
)
GENERATE = replace(
    CHAT, name="/api/generate", text_fields=("system", "prompt", "suffix"), sample=None
)
EMBED = replace(
    CHAT,
    name="/api/embed",
    text_fields=("input",),
    answer_keys=("embeddings",),
    sample={"input": "Hi"},
)
OLD_EMBED = replace(
    GENERATE, name="/api/embeddings", text_fields=("prompt",), answer_keys=("embedding",)
)
_OPENAI_CHAT = replace(common.CHAT, text_fields=CHAT.text_fields)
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
    version = await _signature(look) or ()
    models = await identity.kept.learn("models", partial(_models, look, version))
    if models is None:
        return None
    generating = partial(OllamaEndpoint, identity=identity, models=models, generates=True)
    embedding = partial(OllamaEndpoint, identity=identity, models=models, generates=False)
    read_responses: Reader[Native] = partial(responses.read, version=version)
    read_messages: Reader[Native] = anthropic.read
    read_chat: Reader[Native] = openai.read_chat
    if version != _SHOWN:
        read_chat = in_doubt(read_chat, common.CHAT.name)
        read_responses = in_doubt(read_responses, common.RESPONSES.name)
        read_messages = in_doubt(read_messages, common.MESSAGES.name)
    if version < _SAME_TRANSLATIONS_FROM:
        read_responses = partial(_too_old, common.RESPONSES)
        read_messages = partial(_too_old, common.MESSAGES)
    diagnoses = []
    if version[:2] > _NEWEST_TESTED:
        diagnoses.append(untested("Ollama", dotted(_NEWEST_TESTED)))

    server = KIND.server(
        identity,
        dict.fromkeys(await look.model_lengths()),
        generating(CHAT, native.read_chat),
        generating(GENERATE, native.read_generate),
        embedding(EMBED, native.read_embed),
        embedding(OLD_EMBED, native.read_old_embed),
        generating(_OPENAI_CHAT, read_chat),
        generating(common.COMPLETIONS, openai.read_completion),
        embedding(common.EMBEDDINGS, openai.read_embeddings),
        generating(common.RESPONSES, read_responses),
        generating(common.MESSAGES, read_messages),
        common.COUNT_TOKENS,  # Ollama has no such route, and its 404 tells a client to do without
        *map(Pass, _PASSED),
        judges_host=True,
        length_of=models.length_of,
        diagnoses=tuple(diagnoses),
    )
    reason = _why_unguardable(version)
    return Unwell(server, reason, spared=_PASSED) if reason else server


async def _models(look: Look, version: Version) -> Models | None:
    """It gives None for a server that only imitates Ollama's routes, which has a /health."""
    if (await look.first_health()).status != 404:
        return None
    return Models(CountingCalls(look.site.client, look.origin), look.site, version)


def _too_old(api: Api, body: JsonObject) -> NoReturn:
    raise uncountable(
        api.name, f"that route is counted from Ollama {dotted(_SAME_TRANSLATIONS_FROM)}"
    )


def _why_unguardable(version: Version) -> str | None:
    if version < _OLDEST:
        return (
            f"Ollama {dotted(version)} ignores `truncate`, so what it cuts cannot be seen; "
            f"upgrade it to {dotted(_OLDEST)} or later"
        )
    if version == (0, 30, 0):
        return "Ollama 0.30.0 leaves cached tokens out of its counts; use any other release"
    return None


KIND = Kind(
    "ollama",
    "Ollama",
    apis=(
        CHAT,
        GENERATE,
        EMBED,
        OLD_EMBED,
        _OPENAI_CHAT,
        common.COMPLETIONS,
        common.EMBEDDINGS,
        common.RESPONSES,
        common.MESSAGES,
        *_PASSED,
    ),
    closed=("/v1/images/generations", "/v1/images/edits", "/v1/audio/transcriptions"),
    signature=_signature,
    table=_table,
)
