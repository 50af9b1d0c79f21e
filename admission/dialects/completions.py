"""/v1/completions."""

from admission.counting.prompts import Prompt
from admission.dialects import envelopes
from admission.dialects.reading import integer, plain_prompts, truncation
from admission.errors import uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.output import OutputAsk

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


API = Api(
    name="/v1/completions",
    envelope=envelopes.openai,
    read=read,
    content=("prompt", "suffix"),
    sample={"prompt": "Hi", "max_tokens": 1},
)
