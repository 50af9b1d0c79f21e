"""Everything that can be settled before a server is asked. A fault here stops the start."""

from dataclasses import dataclass

from admission.client import Client
from admission.counting.local import LocalTokenizer
from admission.dialects.routes import Router
from admission.policy.limits import Limits
from admission.settings import Settings
from admission.spyre import Hardware, read_hardware
from admission.vendor.loader import ShimFile, load_shim


@dataclass(frozen=True)
class Setup:
    settings: Settings
    router: Router
    hardware: Hardware
    shim_file: ShimFile | None
    tokenizer: LocalTokenizer | None

    @classmethod
    def load(cls, settings: Settings) -> "Setup":
        return cls(
            settings,
            Router(
                has_shim=bool(settings.shim), passed=settings.pass_, strict=settings.strict_routes
            ),
            read_hardware(settings),
            load_shim(settings.shim, settings.shim_config) if settings.shim else None,
            LocalTokenizer(settings.tokenizer) if settings.tokenizer else None,
        )

    def client(self) -> Client:
        key = self.settings.upstream_api_key
        return Client(self.settings.upstream_timeout, key.get_secret_value() if key else None)

    def limits(self, model_len: int) -> Limits:
        settings, hardware = self.settings, self.hardware
        return Limits(
            cap=settings.cap,
            total_cap=settings.total_cap or settings.cap,
            model_len=model_len,
            shapes=hardware.shapes,
            block_size=hardware.block_size,
            pooling_len=hardware.pooling_len,
            default_max_tokens=settings.default_max_tokens,
            clamp=settings.excess_max_tokens == "clamp",
        )
