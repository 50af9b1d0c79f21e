"""Hugging Face's Text Embeddings Inference, which is recognised only so that it can be named."""

from admission.backends.probe import Kind, Look, stand_in
from admission.core.endpoint import Identity
from admission.core.states import Unwell


async def _signature(look: Look) -> object:
    if await look.model_cards():
        return None  # TEI lists no models
    return (await look.get("/info")).body.get("max_input_length")


async def _table(look: Look, identity: Identity) -> Unwell:
    return Unwell(
        stand_in(look.origin, {}),
        f"{look.origin} is Text Embeddings Inference (TEI), which is not supported; start it with "
        "--auto-truncate false, and it refuses long input by itself",
    )


_CLOSED = ("/embed", "/embed_all", "/embed_sparse", "/predict", "/similarity")
KIND = Kind("tei", "TEI", (), _CLOSED, _signature, _table)
