"""The settings and the hardware, as the limits that they put on one request."""

from admission.config.settings import Cap, Settings
from admission.config.spyre import read_hardware
from admission.core.limits import UNLIMITED, Limits, Window
from admission.core.unread import Place

# An agent must have room for a summary of its history.
_AGENTS_OUTPUT_SHARE, _AGENTS_MOST_OUTPUT = 16, 2048
CLIENTS_CAP = "this client's own cap"


class Rules:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.hardware = read_hardware(settings)
        self.allowed_unread = {*settings.allow_unread, *[Place.IMAGES] * settings.agent}

    def caps(self, clients_cap: Cap | None = None) -> tuple[int, int]:
        """The cap and the total cap, for a client that may have a cap of its own."""
        given = clients_cap or self.settings.cap
        cap = UNLIMITED if given == "auto" else given
        return cap, self.settings.total_cap or cap

    def limits(
        self, window: Window, clients_cap: Cap | None = None, slides: bool = False
    ) -> Limits:
        settings, hardware = self.settings, self.hardware
        cap, total_cap = self.caps(clients_cap)
        model_len = min(window.model_len, settings.max_model_len or UNLIMITED)
        share = (
            min(model_len // _AGENTS_OUTPUT_SHARE, _AGENTS_MOST_OUTPUT) if settings.agent else None
        )
        return Limits(
            cap=cap,
            total_cap=total_cap,
            model_len=model_len,
            min_output=settings.min_output_tokens or share,
            shapes=hardware.shapes,
            block_size=hardware.block_size,
            pooling_len=hardware.pooling_len,
            default_max_tokens=settings.default_max_tokens or window.default_output,
            clamp=settings.excess_max_tokens == "clamp",
            cap_name=CLIENTS_CAP if clients_cap else "the cap, which --cap sets",
            window=window,
            slides=slides,
        )
