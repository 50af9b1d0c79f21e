"""vLLM, which is known by a /tokenize that counts as vLLM's does."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from admission.apis import common, decisions
from admission.backends.probe import Kind, Look, unhealthy
from admission.backends.vllm.endpoints import endpoints
from admission.backends.vllm.invocations import INVOCATIONS
from admission.backends.vllm.passed import PASSED
from admission.backends.vllm.releases import Release
from admission.backends.vllmstyle import Shared
from admission.core.advice import roomy_length
from admission.core.endpoint import Cuts, Identity
from admission.core.errors import BadSetting, Code, Refusal
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.core.limits import Window
from admission.core.server import Diagnosis, Server
from admission.counting.calls import TooLongToCount
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Text
from admission.counting.readers import chat, cohere, pooling, scoring
from admission.counting.remote import RemoteTokenizer
from admission.counting.samples import TEXTS
from admission.counting.servercounter import ServerCounter
from admission.counting.tokenizing import Tokenizing
from admission.counting.trust import Trust

_NO_TOKENIZER_FOUND = Diagnosis(
    "note", "tokenizer", "--tokenizer auto found none that agrees with vLLM, so vLLM counts"
)
# Each is one token of gpt-oss, whose folder may have any name.
_HARMONY = Text("<|channel|><|constrain|>", add_special_tokens=False)
_MEASURING_SECONDS = 60
_SIGNATURE_KEYS = ("id", "root", "max_model_len", "owned_by")


@dataclass(frozen=True)
class _Tested:
    """What is kept of a server once its /tokenize has passed the test."""

    remote: RemoteTokenizer
    counter: ServerCounter
    # The context length that /tokenize gave then.
    model_len: int | None


async def _signature(look: Look) -> object:
    """Describe its models, but not its LoRA adapters, which come and go and change no count."""
    has_no_health = 400 <= (await look.first_health()).status < 500
    if has_no_health or (await look.get("/v1/models")).status >= 500:
        return None
    base_models = [card for card in await look.model_cards() if not card.get("parent")]
    return [[card.get(key) for key in _SIGNATURE_KEYS] for card in base_models]


async def _table(look: Look, identity: Identity) -> Server | None:
    tested = await identity.kept.learn("tested", partial(_test, look, identity))
    if not tested:
        return None
    # Now that it is known to be vLLM, its /health is known to run no model.
    health = await look.get("/health")
    if health.status != 200:
        raise unhealthy(look.origin, health)
    if look.in_doubt and not await tested.remote.check():
        return None
    release = await identity.facts.learn("release", partial(_measure, look, identity, tested))
    models = await look.model_lengths()
    model_len = look.least_length(*models.values(), tested.model_len)

    def window_of(model: str | None) -> Window:
        length = models.get(model or "") or model_len
        # Each answer of /tokenize has the length, and so shows a restart sooner than a probe does.
        latest = tested.remote.model_lens.get(model or "", length)
        if latest != tested.model_len:
            length = min(length, latest)
        return Window(length, cuts_for_output=release.cuts_for_output, advice=_advice)

    untested_models = _models_with_other_weights(await look.model_cards())
    tokenizing = Tokenizing(
        tested.counter,
        window_of,
        untested_models,
        release.shows_prompts,
        ignores_media=release.is_harmony,
    )
    shared = Shared(look.site, identity, Cuts.ON_A_SWITCH, tokenizing, next(iter(models), None))
    diagnoses = release.diagnoses()
    if look.site.settings.tokenizer == "auto" and not tested.counter.trust:
        diagnoses += (_NO_TOKENIZER_FOUND,)
    return KIND.server(
        identity,
        models,
        *endpoints(shared, tested.counter, release),
        *PASSED,
        model_len=model_len,
        tiny_count=("/tokenize", b'{"prompt": "ready"}'),
        diagnoses=diagnoses,
        counter=tested.counter,
        shows_prompts=release.shows_prompts,
    )


def _advice(needed: int) -> str:
    """No route gives the most that the model allows, and above that vLLM does not start."""
    return (
        f"If the model allows, start vLLM with --max-model-len {roomy_length(needed)}; "
        "without that flag it already gives all that the model allows."
    )


async def _test(look: Look, identity: Identity) -> _Tested | None:
    """Make the counter for a new server. It gives None if the server is not vLLM."""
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
    """A call that hangs must not hold up the probes that follow."""
    try:
        async with asyncio.timeout(_MEASURING_SECONDS):
            return await _ask_about_release(look, identity, tested)
    except TimeoutError:
        why = f"{look.origin}/tokenize was silent for {_MEASURING_SECONDS} s"
        raise Refusal(Code.UPSTREAM_TIMEOUT, why) from None


async def _ask_about_release(look: Look, identity: Identity, tested: _Tested) -> Release:
    """Ask /tokenize how this release and this tokenizer behave. None of it runs the model."""
    remote = tested.remote
    version = str((await look.get("/version")).body.get("version"))
    # This test draws an error, which the server logs, so it is made once for each version.
    if identity.kept.get("version") != version:
        remote.reads_effort = await remote.ask_if_it_reads_effort()
        identity.kept.put("version", version)
    remote.shortens_ids = await remote.ask_if_it_shortens_ids()
    if tested.counter.trust:
        first_model = next(iter(await look.model_lengths()), None)
        await tested.counter.trust.compare_texts(first_model)
    is_harmony = len(await remote.ids(_HARMONY, Caller())) == 2
    return Release.read(version, is_harmony, is_mistral=remote.shortens_ids)


async def _find_tokenizer(look: Look) -> LocalTokenizer | None:
    """Load the tokenizer of the first model, whose `root` is what vLLM was started with."""
    cards = await look.model_cards()
    if not cards:
        return None
    name = str(cards[0].get("root") or cards[0].get("id"))
    try:
        return await asyncio.to_thread(LocalTokenizer, name)
    except BadSetting:
        return None


async def _counts_as_vllm(remote: RemoteTokenizer) -> bool:
    """Test /tokenize. A 200 is no proof: others answer the same body with no tokens, or any."""
    try:
        short = await remote.check()
        longer = await remote.ids(Text(f"ready {TEXTS[0]}", add_special_tokens=False), Caller())
    except TooLongToCount:
        return True
    except Refusal as refusal:
        if refusal.code is Code.NOT_READY or refusal.blames_client:
            return False
        raise
    gave_a_length = bool(remote.model_lens.get(""))
    return gave_a_length and 0 < len(short) < len(longer)


def _models_with_other_weights(cards: list[JsonObject]) -> frozenset[str]:
    """Name the models that are neither the first one nor an adapter of it."""
    roots = {str(card.get("id")): card.get("root") for card in cards}
    first_root = next(iter(roots.values()), None)
    names = set()
    for card in cards:
        root = roots.get(str(card.get("parent")), card.get("root"))
        if root != first_root:
            names.add(str(card.get("id")))
    return frozenset(names)


KIND = Kind(
    "vllm",
    "vLLM",
    apis=(
        common.CHAT,
        chat.BATCH_API,
        common.COMPLETIONS,
        common.RESPONSES,
        common.MESSAGES,
        *pooling.APIS,
        scoring.RERANK_API,
        scoring.SCORE_API,
        cohere.API,
        decisions.SYSTEM_ONE,
        decisions.OPENAI_DECISIONS,
        INVOCATIONS,
        *(row.api for row in PASSED),
    ),
    closed=(
        "/generative_scoring",
        "/v2/chat",
        "/inference/v1/generate",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/v1/realtime",
    ),
    signature=_signature,
    table=_table,
)
