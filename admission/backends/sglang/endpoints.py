"""SGLang's two counted routes. Its /tokenize is like vLLM's, but reads a chat in its own way."""

from admission.apis.conversations import chat_output
from admission.apis.reading import integer, objects
from admission.core.api import Api
from admission.core.endpoint import Cuts, Endpoint, Identity, PendingCount
from admission.core.errors import uncountable
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.counting.plain import plain_prompts
from admission.counting.prompts import Chat, Prompt
from admission.counting.switches import check_switches
from admission.counting.tokenizing import Tokenizing

# /tokenize makes a chat request of all its fields but these, which only it would obey.
_NOT_FOR_TOKENIZE = ("model", "prompt", "add_generation_prompt", "add_special_tokens", "stream")
_HIDDEN_PROMPTS = ("input_ids", "input_embeds", "session_params")
_TEXT_PARTS = ("text", "thinking", "tool_reference")


class SglangEndpoint(Endpoint[Prompt]):
    """A route that SGLang's /tokenize counts."""

    def __init__(
        self,
        api: Api,
        reader: Reader[Prompt],
        identity: Identity,
        cuts: Cuts,
        tokenizing: Tokenizing,
    ) -> None:
        super().__init__(api, identity, cuts)
        self._reader = reader
        self._tokenizing = tokenizing

    def read(self, body: JsonObject) -> Job[Prompt]:
        for field in _HIDDEN_PROMPTS:
            if body.get(field) is not None:
                raise uncountable(field, "it changes the prompt where no count sees it")
        return self._reader(body)

    def count(self, job: Job[Prompt], caller: Caller) -> PendingCount:
        return self._tokenizing.count(job.prompts, caller)

    async def show(self, job: Job[Prompt], caller: Caller) -> str:
        return await self._tokenizing.show(job.prompts, caller)


def read_chat(body: JsonObject) -> Job[Prompt]:
    """Read a request to /v1/chat/completions."""
    for message in objects(body.get("messages"), "messages"):
        if _has_other_parts_than_text(message):
            raise uncountable("messages", "the server's count leaves out parts other than text")
    check_switches(body, "chat_template_kwargs")
    request = {key: value for key, value in body.items() if key not in _NOT_FOR_TOKENIZE}
    return Job([Chat(request)], "messages", chat_output(body), model=body.get("model"))


def read_completion(body: JsonObject) -> Job[Prompt]:
    """Read a request to /v1/completions."""
    if body.get("suffix"):
        raise uncountable("suffix", "the server renders it with a template of its own")
    # It always adds the special tokens, so no other field is shown to the reader.
    prompts = plain_prompts({"prompt": body.get("prompt")}, "prompt")
    output = OutputAsk("max_tokens", integer(body, "max_tokens"), unset_means=16)
    return Job(prompts, "prompt", output, model=body.get("model"))


def _has_other_parts_than_text(message: JsonObject) -> bool:
    parts = message.get("content")
    if not isinstance(parts, list):
        return False
    return any(isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in parts)
