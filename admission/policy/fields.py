"""Fields that cut, hide or replace the prompt, or that run code on the server."""

import re

from admission.errors import Code, Refusal, uncountable
from admission.jsonbody import JsonObject

# These reach the tokenizer itself, so /tokenize would count the prompt already cut.
_TOKENIZER_DOORS = ("chat_template_kwargs", "mm_processor_kwargs")
_OFF = (None, False, "do_not_truncate", "do_not_pad")
TOKENIZER_SWITCHES = ("tokenize", "truncation", "max_length", "padding", "tokenizer_kwargs")
_WATCHED = frozenset(
    {*_TOKENIZER_DOORS, "kv_transfer_params", "prompt_embeds", "logits_processors"}
)


def check_fields(body: JsonObject, allowed_processors: re.Pattern[str] | None) -> None:
    if _WATCHED.isdisjoint(body):
        return
    for door in _TOKENIZER_DOORS:
        kwargs = body.get(door)
        if isinstance(kwargs, dict):
            _check_tokenizer_switches(door, kwargs)
    transfer = body.get("kv_transfer_params")
    if isinstance(transfer, dict) and transfer.get("prompt_token_ids") is not None:
        raise uncountable("kv_transfer_params.prompt_token_ids", "it runs in place of the prompt")
    if body.get("prompt_embeds") not in (None, []):
        raise uncountable("prompt_embeds", "/tokenize does not read embeddings")
    if processors := body.get("logits_processors"):
        for processor in processors if isinstance(processors, list) else [processors]:
            _check_processor(processor, allowed_processors)


def _check_tokenizer_switches(door: str, kwargs: JsonObject) -> None:
    switches = [name for name in ("truncation", "padding") if kwargs.get(name) not in _OFF]
    # A chat template turns truncation off unless it is asked for. A processor does not.
    cuts_by_default = door != "chat_template_kwargs" and kwargs.get("truncation") is None
    if cuts_by_default and kwargs.get("max_length") is not None:
        switches.append("max_length")
    if switches:
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"`{door}.{switches[0]}` can cut or pad the prompt where no count sees it. "
            "Send the request without it.",
            param=f"{door}.{switches[0]}",
        )
    for name in "tokenizer_kwargs", "text_kwargs":
        if isinstance(kwargs.get(name), dict):
            _check_tokenizer_switches(f"{door}.{name}", kwargs[name])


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
