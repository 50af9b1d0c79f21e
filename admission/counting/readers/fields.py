"""vLLM's fields that cut, hide or replace the prompt, or that run code on the server."""

import re
from collections.abc import Sequence

from admission.apis.reading import integer
from admission.core.errors import Code, Refusal, uncountable
from admission.core.inputs import Slicing, Truncation
from admission.core.jsonbody import JsonObject
from admission.counting.prompts import Prompt, characters
from admission.counting.switches import check_switches


def truncation(body: JsonObject, prompts: Sequence[Prompt]) -> Truncation | None:
    """Read the leave to cut that `truncate_prompt_tokens` gives."""
    keep = integer(body, "truncate_prompt_tokens")
    if keep is None:
        return None
    if body.get("truncation_side") is None:
        return Truncation("truncate_prompt_tokens", keep)
    slicing = Slicing("truncation_side", max(map(characters, prompts)))
    return Truncation("truncate_prompt_tokens", keep, slicing)


def switches_to_disable(body: JsonObject) -> dict[str, object]:
    """The fields to leave out of a request that has `truncate_prompt_tokens`."""
    if body.get("truncate_prompt_tokens") is None:
        return {}
    return {name: None for name in ("truncate_prompt_tokens", "truncation_side") if name in body}


def check_fields(body: JsonObject, allowed_processors: re.Pattern[str] | None) -> None:
    """Raise if a body has a field that no count could cover, or that runs code."""
    check_switches(body, "chat_template_kwargs")
    check_switches(body, "mm_processor_kwargs")
    transfer = body.get("kv_transfer_params")
    if isinstance(transfer, dict) and transfer.get("prompt_token_ids") is not None:
        raise uncountable("kv_transfer_params.prompt_token_ids", "it runs in place of the prompt")
    if body.get("prompt_embeds") not in (None, []):
        raise uncountable("prompt_embeds", "/tokenize does not read embeddings")
    processors = body.get("logits_processors") or []
    if not isinstance(processors, list):
        processors = [processors]
    for processor in processors:
        _check_processor(processor, allowed_processors)


def _check_processor(processor: object, allowed: re.Pattern[str] | None) -> None:
    name = processor.get("qualname") if isinstance(processor, dict) else processor
    if allowed is None:
        why = "no logits processor is allowed, since --logits-processor-pattern is not set"
    elif not isinstance(name, str):
        why = "each entry must be a name, or an object with a `qualname`"
    # vLLM anchors only the start, so that `mypkg` would admit `mypkg_other`.
    elif not allowed.fullmatch(name):
        why = f"{name[:200]!r} does not match --logits-processor-pattern"
    else:
        return
    message = f"`logits_processors` is refused: {why}."
    raise Refusal(Code.LOGITS_PROCESSOR_NOT_ALLOWED, message, param="logits_processors")
