"""/v1/completions."""

from admission.backends.vllm.readers.fields import truncation
from admission.core.errors import uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.tokenizer.prompts import Prompt
from admission.wire.reading import integer, plain_prompts

_API_DEFAULT_MAX_TOKENS = 16


def read(body: JsonObject) -> Job[Prompt]:
    if body.get("suffix") is not None:
        raise uncountable("suffix", "models that take one render it in a form of their own")
    output = OutputAsk(
        "max_tokens",
        integer(body, "max_tokens"),
        unset_means=_API_DEFAULT_MAX_TOKENS,
        floor=integer(body, "min_tokens") or 0,
    )
    prompts = plain_prompts(body, "prompt")
    return Job(prompts, "prompt", output, truncation(body, prompts), body.get("model"))
