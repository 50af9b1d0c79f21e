"""SGLang. Its /tokenize answers as vLLM's does, but reads a chat in its own way."""

from functools import partial

from admission.apis import common
from admission.apis.conversations import chat_output
from admission.apis.reading import integer, objects
from admission.backends.probe import Kind, Look, untested, version_in
from admission.backends.sglang.passed import PASSED
from admission.core.errors import not_ready, uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject, parse_json
from admission.core.output import OutputAsk
from admission.core.server import Cuts, Diagnosis, Endpoint, Identity, Server
from admission.counting.plain import plain_prompts
from admission.counting.prompts import Chat, Prompt
from admission.counting.remote import RemoteTokenizer
from admission.counting.servercounter import ServerCounter
from admission.counting.switches import check_switches
from admission.counting.tokenizing import Tokenizing, windows

# /tokenize makes a chat request of all its fields but these, which only it would obey.
_NOT_FOR_TOKENIZE = ("model", "prompt", "add_generation_prompt", "add_special_tokens", "stream")
_HIDDEN_PROMPTS = ("input_ids", "input_embeds", "session_params")
_TEXT_PARTS = ("text", "thinking", "tool_reference")
_NEWEST_TESTED = (0, 5, 23)
# From here a prompt may be as long as max_req_input_len, and before, it must be shorter.
_INCLUSIVE_FROM = (1, 0, 1)


def _read_chat(body: JsonObject) -> Job[Prompt]:
    _check_fields(body)
    for message in objects(body.get("messages"), "messages"):
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        if any(isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in parts):
            raise uncountable("messages", "the server's count leaves out parts other than text")
    check_switches(body, "chat_template_kwargs")
    request = {key: value for key, value in body.items() if key not in _NOT_FOR_TOKENIZE}
    return Job([Chat(request)], "messages", chat_output(body), model=body.get("model"))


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


async def _signature(look: Look) -> object:
    """It does not ask /health, which generates a token."""
    if not await look.owned_by("sglang"):
        return None
    return await look.model_lengths(), await _read_info(look)


async def _table(look: Look, identity: Identity) -> Server:
    counter = await identity.kept.learn("counter", partial(_tested, look, identity))
    models, (longest, auto_truncates, version) = await look.model_lengths(), await _read_info(look)
    model_len, limit = (
        look.least_length(*models.values()),
        (longest, "the server's max_req_input_len"),
    )
    if version < _INCLUSIVE_FROM:
        limit = longest - 1, f"{limit[1]}, less one"
    engine = Tokenizing(counter, windows(models, model_len, input_len=limit))
    cuts = Cuts.UNASKED if auto_truncates else Cuts.NEVER
    unused = Diagnosis("note", "tokenizer", "--tokenizer is not used with SGLang")
    newer = untested("SGLang", ".".join(map(str, _NEWEST_TESTED)))
    return KIND.server(
        identity,
        models,
        Endpoint(common.CHAT, identity, parse_json, _read_chat, engine.count, engine.show, cuts),
        Endpoint(
            common.COMPLETIONS,
            identity,
            parse_json,
            _read_completion,
            engine.count,
            engine.show,
            cuts,
        ),
        *PASSED,
        model_len=model_len,
        diagnoses=(*[unused] * bool(look.site.tokenizer), *[newer] * (version > _NEWEST_TESTED)),
        limits={"max_input_len": limit},
        counter=counter,
    )


async def _tested(look: Look, identity: Identity) -> ServerCounter:
    remote = RemoteTokenizer(look.site.client, look.origin, identity.facts)
    if not await remote.check():
        raise not_ready(f"SGLang's {look.origin}/tokenize does not count what it is sent")
    return ServerCounter(remote)


async def _read_info(look: Look) -> tuple[int, bool, tuple[int, ...]]:
    """Its limit on a prompt, which the cache can lower, whether it cuts, and its version."""
    for path in "/server_info", "/get_server_info":
        answer = await look.get(path)
        if isinstance(length := answer.body.get("max_req_input_len"), int):
            return (
                length,
                bool(answer.body.get("allow_auto_truncate")),
                version_in(answer.body.get("version")),
            )
    raise not_ready(
        f"SGLang's {look.origin}/server_info answered {answer.status}, with no max_req_input_len; "
        "if it wants a key, pass --upstream-api-key"
    )


KIND = Kind(
    "sglang",
    "SGLang",
    (common.CHAT, common.COMPLETIONS, *(row.api for row in PASSED)),
    ("/generate", "/encode", "/classify", "/vertex_generate", "/invocations"),
    _signature,
    _table,
)
