"""The settings and the hardware, as the limits that they put on one request."""

from admission.config.settings import Cap, Settings
from admission.config.spyre import read_hardware
from admission.core.limits import UNLIMITED, Limits, Window

CLIENTS_CAP = "this client's own cap"


class Rules:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.hardware = read_hardware(settings)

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
        return Limits(
            cap=cap,
            total_cap=total_cap,
            model_len=min(window.model_len, settings.max_model_len or UNLIMITED),
            shapes=hardware.shapes,
            block_size=hardware.block_size,
            pooling_len=hardware.pooling_len,
            default_max_tokens=settings.default_max_tokens or window.default_output,
            clamp=settings.excess_max_tokens == "clamp",
            cap_name=CLIENTS_CAP if clients_cap else "the cap, which --cap sets",
            window=window,
            slides=slides,
        )
