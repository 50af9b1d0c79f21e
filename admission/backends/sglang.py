"""SGLang. Its /tokenize answers as vLLM's does, but reads a chat in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from admission.backends.base import Finding, Probe, required_length
from admission.backends.tokenizing import HELPERS, Tokenizing, read_lengths
from admission.counting.counter import PromptCounter
from admission.counting.prompts import Chat, Prompt
from admission.counting.remote import RemoteTokenizer
from admission.dialects import chat, completions
from admission.dialects.reading import integer, objects, plain_prompts
from admission.errors import not_ready, uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import Window
from admission.policy.output import OutputAsk

# /tokenize makes a chat request of all its fields but these, which only it would obey.
_NOT_FOR_TOKENIZE = ("model", "prompt", "add_generation_prompt", "add_special_tokens", "stream")
_HIDDEN_PROMPTS = ("input_ids", "input_embeds", "session_params")
_LIMIT_NAME = "the server's max_req_input_len, less one"


def _read_chat(body: JsonObject) -> Job[Chat]:
    _check_fields(body)
    for message in objects(body.get("messages"), "messages"):
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        if any(isinstance(part, dict) and str(part.get("type")).endswith("_url") for part in parts):
            raise uncountable("messages", "the server's count leaves out images and sound")
    chat.check_legacy_fields(body, body["messages"])
    request = {key: value for key, value in body.items() if key not in _NOT_FOR_TOKENIZE}
    return Job([Chat(request)], "messages", chat.output_limit(body), model=body.get("model"))


def _read_completion(body: JsonObject) -> Job[Prompt]:
    _check_fields(body)
    if body.get("suffix"):
        raise uncountable("suffix", "the server renders it with a template of its own")
    # It always adds the special tokens.
    prompts = plain_prompts({"prompt": body.get("prompt")}, "prompt")
    output = OutputAsk("max_tokens", integer(body, "max_tokens"), unset_means=16)
    return Job(prompts, "prompt", output, model=body.get("model"))


def _check_fields(body: JsonObject) -> None:
    for field in _HIDDEN_PROMPTS:
        if body.get(field) is not None:
            raise uncountable(field, "it changes the prompt where no count sees it")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sglang(Tokenizing):
    kind = "sglang"
    title = "SGLang"
    apis = (
        replace(chat.API, read=_read_chat),
        replace(completions.API, read=_read_completion),
        *HELPERS,
    )
    closed = ("/generate", "/encode", "/classify", "/vertex_generate", "/invocations")

    origin: str
    # A prompt must be shorter than this, which the size of the cache can put below the context.
    max_req_input_len: int
    auto_truncates: bool

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        if not await probe.owned_by(origin, "sglang"):
            return None
        info = await _read_info(probe, origin)
        remote = RemoteTokenizer(probe.site.client, origin)
        remote.reads_effort = True
        if not await remote.check():
            raise not_ready(f"SGLang's {origin}/tokenize does not count what it is sent")
        models = read_lengths(await probe.model_cards(origin))
        unused = Finding("note", "tokenizer", "--tokenizer is not used with SGLang")
        return cls(
            site=probe.site,
            origin=origin,
            models=models,
            model_len=required_length(
                probe.site, origin, min(filter(None, models.values()), default=0)
            ),
            findings=(unused,) if probe.site.tokenizer else (),
            counter=PromptCounter(remote, None),
            max_req_input_len=info["max_req_input_len"],
            auto_truncates=bool(info.get("allow_auto_truncate")),
        )

    async def recheck(self, probe: Probe) -> Self | None:
        """It does not ask /health, which generates a token."""
        if not await probe.owned_by(self.origin, "sglang"):
            return None
        models = read_lengths(await probe.model_cards(self.origin))
        if probe.in_doubt:
            info = await _read_info(probe, self.origin)
            if info["max_req_input_len"] != self.max_req_input_len:
                return None
        return self if models == self.models else None

    def window(self, model: Any) -> Window:
        return Window(self.length_of(model), (self.max_req_input_len - 1, _LIMIT_NAME))

    def holds_reply(self, api: Api, job: Job[Any]) -> bool:
        return self.auto_truncates

    def own_limits(self) -> Mapping[str, tuple[int | None, str]]:
        return {"max_input_len": (self.max_req_input_len - 1, _LIMIT_NAME)}


async def _read_info(probe: Probe, origin: str) -> JsonObject:
    for path in "/server_info", "/get_server_info":
        answer = await probe.get(origin, path)
        if isinstance(answer.body.get("max_req_input_len"), int):
            return answer.body
    raise not_ready(
        f"SGLang's {origin}/server_info answered {answer.status}, with no max_req_input_len; "
        "if it wants a key, pass --upstream-api-key"
    )
