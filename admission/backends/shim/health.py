"""What a running shim says of itself in /health. Its limits come from here and nowhere else."""

from pydantic import BaseModel, ConfigDict, ValidationError

from admission.backends.shim.loader import ShimFile
from admission.config.settings import Settings, parse_origin
from admission.core.errors import not_ready
from admission.core.jsonbody import JsonObject
from admission.runtime.client import is_loopback

# The vision tower makes one token of 32 x 32 pixels, and adds a start and an end token.
_PIXELS_PER_TOKEN = 1024
_LARGEST_IMAGE_PIXELS = 16_777_216


class _Report(BaseModel):
    model_config = ConfigDict(frozen=True)


class Images(_Report):
    max_images: int
    max_pixels: int | None = None

    @property
    def token_bound(self) -> int:
        """What the shim allows for one image, whatever its real size."""
        return (self.max_pixels or _LARGEST_IMAGE_PIXELS) // _PIXELS_PER_TOKEN + 2


class TwoWay(_Report):
    backend: str | None = None


class ShimHealth(_Report):
    model: str
    backend: str | None = None
    max_state_tokens: int
    vllm_max_model_len: int | None = None
    layout: str | None = None
    chat_template: bool | None = None
    state_compact: bool | None = None
    prefill: str | None = None
    max_options: int | None = None
    # From the images release on, where they are switched on.
    images: Images | None = None
    # From the latest release on.
    selector: str | None = None
    state_cap: int | None = None
    two_way: TwoWay | None = None

    @classmethod
    def read(cls, body: JsonObject) -> "ShimHealth":
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise not_ready(f"the shim's /health has no usable `{field}`") from None

    @property
    def vllm_address(self) -> str | None:
        backend = self.backend
        if not backend and self.two_way:
            backend = self.two_way.backend
        return backend.removeprefix("vllm ") if backend else None


def locate_vllm(settings: Settings, health: ShimHealth) -> str:
    """Give the address of the vLLM behind a shim."""
    if settings.vllm:
        return settings.vllm
    if (health.vllm_address or "").startswith("inprocess://"):
        return settings.upstream  # the vendor's fork of vLLM runs the shim on its own port
    try:
        origin = parse_origin(health.vllm_address or "")
    except ValueError:
        raise not_ready("the shim's /health does not say where vLLM is; pass --vllm") from None
    if is_loopback(origin) and not is_loopback(settings.upstream):
        raise not_ready(f"the shim reaches vLLM at {origin}, on its own host; pass --vllm")
    return origin


def check_same_shim(file: ShimFile, health: ShimHealth) -> None:
    """Refuse to count with a file or a config that is not the running shim's."""
    if health.selector not in (None, "v2", "headtail"):
        raise not_ready(f"the shim cuts by a rule unknown to this proxy: {health.selector!r}")
    differs_on_selectors = file.has("SELECTORS") != bool(health.selector)
    lacks_images = health.images and not file.has("extract_images")
    if differs_on_selectors or lacks_images:
        raise not_ready(
            f"{file.path} is not the running shim's release; point --shim at the file it runs"
        )
    contract = file.contract
    ours = {
        "layout": contract.layout,
        "chat_template": contract.chat,
        "state_compact": contract.state_compact,
        "prefill": contract.prefill,
        "max_options": len(contract.labels),
    }
    for name, value in ours.items():
        theirs = getattr(health, name)
        if theirs not in (None, value):
            raise not_ready(
                f"{file.config_path} has {name} {value!r} where the running shim has {theirs!r}; "
                "point --shim-config at the config it runs with"
            )
