"""Ask the servers behind what they are and how they are. Each finding says what mends it."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import quote

from yarl import URL

from admission.client import Answer, Client
from admission.errors import Refusal, not_ready
from admission.settings import Settings, parse_origin
from admission.vendor.health import ShimHealth

_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Engine:
    """A running vLLM or KServe. Any change in it means that all else must be checked again."""

    origin: str
    is_kserve: bool
    # Each model's name and weights. Empty if the list is behind a key that the proxy lacks.
    models: tuple[tuple[str, str], ...]
    model_len: int | None


async def read_health(client: Client, origin: str, who: str, flag: str) -> Answer:
    try:
        return await _get(client, f"{origin}/health")
    except Refusal as refusal:
        raise not_ready(f"{refusal.message}; start {who}, or check {flag}") from None


async def _get(client: Client, url: str) -> Answer:
    return await client.call(url, timeout=_PATIENCE_SECONDS)


def read_shim_health(answer: Answer, upstream: str) -> ShimHealth:
    if "shim" not in answer.body:
        raise not_ready(
            f"{upstream}/health answered {answer.status} and not as a shim does; "
            "point --upstream at the shim, or leave out --shim"
        )
    return ShimHealth.read(answer.body)


def check_shim_up(answer: Answer) -> None:
    if answer.status != 200:
        why = "it is warming up" if answer.body.get("warming") else answer.body.get("error")
        raise not_ready(f"the shim's /health answered {answer.status}: {str(why)[:300]}")


def locate_vllm(settings: Settings, health: ShimHealth) -> str:
    if settings.vllm:
        return settings.vllm
    try:
        origin = parse_origin(health.vllm_address or "")
    except ValueError:
        raise not_ready("the shim's /health does not say where vLLM is; pass --vllm") from None
    if _is_loopback(origin) and not _is_loopback(settings.upstream):
        raise not_ready(f"the shim reaches vLLM at {origin}, on its own host; pass --vllm")
    return origin


async def read_engine(client: Client, origin: str, health: Answer | None = None) -> Engine:
    """`health` is the origin's /health, if that has just been read."""
    health = health or await read_health(client, origin, "vLLM", "--vllm")
    if health.status == 404:
        return await _read_kserve(client, origin)
    if health.status != 200:
        raise not_ready(f"vLLM's {origin}/health answered {health.status}")
    listed = (await _get(client, f"{origin}/v1/models")).body.get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    # LoRA adapters come and go, and change neither the tokenizer nor the length.
    bases = [card for card in cards if not card.get("parent")]
    lengths = [
        card["max_model_len"] for card in bases if isinstance(card.get("max_model_len"), int)
    ]
    models = tuple((str(card.get("id")), str(card.get("root"))) for card in bases)
    return Engine(origin, False, models, min(lengths, default=None))


async def cuts_for_output(client: Client, engine: Engine) -> bool:
    """Whether "cut to fit" makes room for the whole output limit, as vLLM did before 0.32."""
    version = (await _get(client, f"{engine.origin}/version")).body.get("version")
    numbers = re.match(r"(\d+)\.(\d+)", str(version))
    return not numbers or (int(numbers[1]), int(numbers[2])) < (0, 32)


async def _read_kserve(client: Client, origin: str) -> Engine:
    server = await _get(client, f"{origin}/v2/health/ready")
    if server.status == 404:
        raise not_ready(
            f"{origin} has no /health and no /v2/health/ready; check --upstream and --vllm"
        )
    if server.status != 200:
        raise not_ready(f"KServe's {origin}/v2/health/ready answered {server.status}")
    # That route is 200 while a model still loads, so each model is asked too.
    listed = (await _get(client, f"{origin}/v1/models")).body.get("models")
    names = [str(name) for name in listed] if isinstance(listed, list) else []
    for name in names:
        model = await _get(client, f"{origin}/v2/models/{quote(name, safe='')}/ready")
        if model.status >= 500:
            raise not_ready(f"KServe's model {name!r} is not ready")
    return Engine(origin, True, tuple((name, "") for name in names), None)


def _is_loopback(origin: str) -> bool:
    host = URL(origin).host or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
