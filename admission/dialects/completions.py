"""/v1/completions."""

from admission.dialects.job import Job, integer, plain_prompts, truncation
from admission.errors import uncountable
from admission.jsonbody import JsonObject
from admission.policy.output import OutputAsk

_API_DEFAULT_MAX_TOKENS = 16


def read(body: JsonObject) -> Job:
    if body.get("suffix") is not None:
        raise uncountable("suffix", "models that take one render it in a form of their own")
    output = OutputAsk(
        "max_tokens",
        integer(body, "max_tokens"),
        unset_means=_API_DEFAULT_MAX_TOKENS,
        floor=integer(body, "min_tokens") or 0,
    )
    return Job(plain_prompts(body, "prompt"), "prompt", output, truncation=truncation(body))
