"""The settings and the hardware, as the limits that they put on one request."""

from admission.config.settings import Cap, Settings
from admission.config.spyre import read_hardware
from admission.core.limits import UNLIMITED, Limits, Window

# An answer needs a sixteenth of the context, or this many tokens if that is less.
_ANSWERS_SHARE = 16
_ENOUGH_FOR_AN_ANSWER = 2048


class Policy:
    """The settings in force, in the form that the gate needs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.hardware = read_hardware(settings)
        self.allowed_unread = set(settings.allow_unread)
        # The lowest limit on one prompt, apart from the cap, that does not come from the server.
        lengths = [settings.max_model_len, self.hardware.pooling_len]
        lengths.append(max((shape.prompt_length for shape in self.hardware.shapes), default=None))
        self.least_length = min(filter(None, lengths), default=UNLIMITED)

    def caps(self, clients_cap: Cap | None = None) -> tuple[int, int]:
        """The cap and the total cap, for a client that may have a cap of its own."""
        setting = clients_cap or self.settings.cap
        cap = UNLIMITED if setting == "auto" else setting
        return cap, self.settings.total_cap or cap

    def excess_max_tokens(self, slides: bool) -> str:
        """What is done with an output limit that does not fit: "clamp" or "refuse"."""
        if self.settings.excess_max_tokens:
            return self.settings.excess_max_tokens
        # A server that slides takes any limit, so its clients have never had to lower theirs.
        return "clamp" if slides else "refuse"

    def limits(
        self, window: Window, clients_cap: Cap | None = None, slides: bool = False
    ) -> Limits:
        """Give the limits on one request, of which the server allows `window`."""
        settings, hardware = self.settings, self.hardware
        cap, total_cap = self.caps(clients_cap)
        model_len = min(window.model_len, settings.max_model_len or UNLIMITED)
        min_output = settings.min_output_tokens
        if min_output is None and (slides or settings.agent):
            min_output = min(model_len // _ANSWERS_SHARE, _ENOUGH_FOR_AN_ANSWER)
        return Limits(
            cap=cap,
            total_cap=total_cap,
            model_len=model_len,
            min_output=min_output,
            shapes=hardware.shapes,
            block_size=hardware.block_size,
            pooling_len=hardware.pooling_len,
            default_max_tokens=settings.default_max_tokens or window.default_output,
            clamp=self.excess_max_tokens(slides) == "clamp",
            cap_is_clients_own=clients_cap is not None,
            window=window,
            slides=slides,
        )
