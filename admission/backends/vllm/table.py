"""vLLM, known by a /tokenize that counts as vLLM's does."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from admission.apis import common
from admission.backends.probe import Kind, Look, unhealthy
from admission.backends.vllm.endpoints import INVOCATIONS, POOLING_APIS, Maker, endpoints
from admission.backends.vllm.passed import PASSED
from admission.backends.vllm.releases import Release
from admission.backends.vllm.retrieval import Retrieval
from admission.core.errors import BadSetting, Code, Refusal
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.core.limits import Window
from admission.core.server import Cuts, Diagnosis, Identity, Server
from admission.counting.calls import TooLongToCount
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Text
from admission.counting.readers import chat, cohere, scoring
from admission.counting.remote import RemoteTokenizer
from admission.counting.samples import TEXTS
from admission.counting.servercounter import ServerCounter
from admission.counting.tokenizing import Tokenizing
from admission.counting.trust import Trust

_NONE_FOUND = Diagnosis(
    "note", "tokenizer", "--tokenizer auto found none that agrees with vLLM, so vLLM counts"
)
# Each is one token of gpt-oss, whose folder may have any name.
_HARMONY = Text("<|channel|><|constrain|>", add_special_tokens=False)


@dataclass(frozen=True)
class _Tested:
    remote: RemoteTokenizer
    counter: ServerCounter
    # The length that /tokenize gave then.
    length: int | None


async def _signature(look: Look) -> object:
    """LoRA adapters come and go, and change neither the tokenizer nor the length."""
    has_no_health = 400 <= (await look.first_health()).status < 500
    if has_no_health or (await look.get("/v1/models")).status >= 500:
        return None
    cards = (card for card in await look.model_cards() if not card.get("parent"))
    keys = ("id", "root", "max_model_len", "owned_by")
    return [[card.get(key) for key in keys] for card in cards]


async def _table(look: Look, identity: Identity) -> Server | None:
    tested = await identity.kept.learn("tested", partial(_test, look, identity))
    if not tested:
        return None
    # Now that it is known to be vLLM, its /health is known to run no model.
    health = await look.get("/health")
    if health.status != 200:
        raise unhealthy(look.origin, health.status)
    if look.in_doubt and not await tested.remote.check():
        return None
    release = await identity.facts.learn("release", partial(_measure, look, identity, tested))
    cards, models, remote = await look.model_cards(), await look.model_lengths(), tested.remote
    model_len = look.least_length(*models.values(), tested.length)

    def window(model: str | None) -> Window:
        length = models.get(model or "") or model_len
        if (latest := remote.model_lens.get(model or "", length)) != tested.length:
            length = min(length, latest)
        advice = "For a longer context, start vLLM with --max-model-len {}.".format
        return Window(length, cuts_for_output=release.cuts_for_output, advice=advice)

    engine = Tokenizing(tested.counter, window, _other_weights(cards))
    counted = endpoints(
        Maker(look.site, identity, Cuts.ON_A_SWITCH),
        engine,
        Retrieval(remote.calls, engine, identity.facts),
        release,
    )
    found_none = look.site.settings.tokenizer == "auto" and not tested.counter.trust
    return KIND.server(
        identity,
        models,
        *counted,
        *PASSED,
        model_len=model_len,
        ping=("/tokenize", b'{"prompt": "ready"}'),
        diagnoses=(*release.diagnoses(), *[_NONE_FOUND] * found_none),
        counter=tested.counter,
        shows_prompts=release.shows_prompts,
    )


async def _test(look: Look, identity: Identity) -> _Tested | None:
    site = look.site
    remote = RemoteTokenizer(site.client, look.origin, identity.facts)
    if not await _counts_as_vllm(remote):
        return None
    is_auto = site.settings.tokenizer == "auto"
    local = await _find_tokenizer(look) if is_auto else site.tokenizer
    trust = Trust(local, remote, identity.facts) if local else None
    tested = _Tested(remote, ServerCounter(remote, trust), remote.model_lens.get(""))
    await identity.facts.learn("release", partial(_measure, look, identity, tested))
    if is_auto and tested.counter.disagreement:
        return replace(tested, counter=ServerCounter(remote))
    return tested


async def _measure(look: Look, identity: Identity, tested: _Tested) -> Release:
    """Ask /tokenize how this release and this tokenizer behave. None of it runs the model."""
    remote = tested.remote
    version = str((await look.get("/version")).body.get("version"))
    # This test draws an error, which the server logs, so it is made once for each version.
    if identity.kept.get("version") != version:
        remote.reads_effort = await remote.ask_if_it_reads_effort()
        identity.kept.put("version", version)
    remote.shortens_ids = await remote.ask_if_it_shortens_ids()
    if tested.counter.trust:
        await tested.counter.trust.compare_texts(next(iter(await look.model_lengths()), None))
    is_harmony = len(await remote.ids(_HARMONY, Caller())) == 2
    return Release.read(version, is_harmony)


async def _find_tokenizer(look: Look) -> LocalTokenizer | None:
    """`root` is the name or the folder that vLLM was started with."""
    for card in (await look.model_cards())[:1]:
        with suppress(BadSetting):
            return await asyncio.to_thread(LocalTokenizer, str(card.get("root") or card.get("id")))
    return None


async def _counts_as_vllm(remote: RemoteTokenizer) -> bool:
    """A 200 is no proof: other servers answer the same body with no tokens, or with any."""
    try:
        short = await remote.check()
        longer = await remote.ids(Text(f"ready {TEXTS[0]}", add_special_tokens=False), Caller())
    except TooLongToCount:
        return True
    except Refusal as refusal:
        if refusal.code is Code.NOT_READY or refusal.blames_client:
            return False
        raise
    return 0 < len(short) < len(longer) and bool(remote.model_lens.get(""))


def _other_weights(cards: list[JsonObject]) -> frozenset[str]:
    roots = {str(card.get("id")): card.get("root") for card in cards}
    first = next(iter(roots.values()), None)
    return frozenset(
        str(card.get("id"))
        for card in cards
        if roots.get(str(card.get("parent")), card.get("root")) != first
    )


KIND = Kind(
    "vllm",
    "vLLM",
    apis=(
        *(common.CHAT, chat.BATCH_API, common.COMPLETIONS, common.RESPONSES, common.MESSAGES),
        *(*POOLING_APIS, scoring.RERANK_API, scoring.SCORE_API, cohere.API, INVOCATIONS),
        *(row.api for row in PASSED),
    ),
    closed=(
        *("/generative_scoring", "/v2/chat", "/inference/v1/generate"),
        *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/realtime"),
    ),
    signature=_signature,
    table=_table,
)
