"""Hugging Face's Text Embeddings Inference, which is recognised only so that it can be named."""

from typing import Self

from admission.backends.base import Ailing, Backend, Probe


class Tei(Backend):
    title = "TEI"
    closed = ("/embed", "/embed_all", "/embed_sparse", "/predict", "/similarity")

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        if await probe.model_cards(origin):
            return None
        if "max_input_length" not in (await probe.get(origin, "/info")).body:
            return None
        raise Ailing(
            cls(site=probe.site, origin=origin),
            f"{origin} is Text Embeddings Inference (TEI), which is not supported; start it with "
            "--auto-truncate false, and it refuses long input by itself",
        )
