"""Fields of a conversation for which the proxy has no rule.

Most are sampling parameters, and pass. One that could hold a prompt or an output limit does not:
a server that reads it would run something other than what was counted. llama.cpp's `extra_params`
is such a field, whose keys replace those of the request.
"""

import re
from collections.abc import Iterator
from typing import Any

from admission.apis.fields import FIELDS, SCHEMA_FIELDS, is_sampling
from admission.core.errors import uncountable
from admission.core.jsonbody import JsonObject

# These may hold any text or any keys. Each is counted, or is known to be no part of a prompt.
_KNOWN = {
    *FIELDS,
    *SCHEMA_FIELDS,
    "bad_words",
    "chat_template",
    "chat_template_kwargs",
    "context_management",
    "ec_transfer_params",
    "function_call",
    "grammar",
    "grammar_triggers",
    "guided_choice",
    "guided_grammar",
    "guided_regex",
    "kv_transfer_params",
    "logits_processors",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "options",
    "prediction",
    "reasoning",
    "thinking",
    "tool_choice",
    "vllm_xargs",
    # These are SGLang's.
    "custom_logit_processor",
    "ebnf",
    "regex",
}
_KEY_OF_A_PROMPT_OR_LIMIT = re.compile(
    r"messages|prompt|input|instructions|system|tools|chat_template\w*"
    r"|max_\w*tokens|n_predict|num_predict"
)
# A setting's value is a word, a name or a key. A text with this many spaces was written to be read.
_SPACES_IN_PROSE = 30


def check_unknown_fields(body: JsonObject) -> None:
    """Raise if a field with no rule could hold a prompt or an output limit."""
    for name, value in body.items():
        if name.lower() in _KNOWN or is_sampling(name):
            continue
        if any(_could_be_run(key, item) for key, item in _all_inside(value)):
            why = (
                "the proxy has no rule for this field, and it could hold a prompt or an output "
                "limit; move those to the API's own fields, or leave it out"
            )
            raise uncountable(name[:100], why)


def _could_be_run(key: str, value: Any) -> bool:
    if isinstance(value, str) and value.count(" ") >= _SPACES_IN_PROSE:
        return True
    return value is not None and _KEY_OF_A_PROMPT_OR_LIMIT.fullmatch(key) is not None


def _all_inside(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Give a value and all that it holds, each after its key, if it has one."""
    yield key, value
    if isinstance(value, dict):
        for inner_key, item in value.items():
            yield from _all_inside(item, inner_key)
    elif isinstance(value, list):
        for item in value:
            yield from _all_inside(item)
