"""SGLang: how it is recognised, and its routes."""

from functools import partial
from typing import NamedTuple

from admission.apis import common
from admission.backends.probe import Kind, Look, Version, dotted, untested, version_in
from admission.backends.sglang.endpoints import SglangEndpoint, read_chat, read_completion
from admission.backends.sglang.passed import PASSED
from admission.core.endpoint import Cuts, Identity
from admission.core.errors import not_ready
from admission.core.limits import InputLimit
from admission.core.server import Diagnosis, Server
from admission.counting.remote import RemoteTokenizer
from admission.counting.servercounter import ServerCounter
from admission.counting.tokenizing import Tokenizing, windows

_NEWEST_TESTED = (0, 5, 23)
# From here a prompt may be as long as max_req_input_len, and before, it must be shorter.
_INCLUSIVE_FROM = (1, 0, 1)
# A prompt and its output together may be this much longer than max_req_input_len. SGLang lowers an
# output limit that would pass that.
_ROOM_FOR_OUTPUT = 4


class _ServerInfo(NamedTuple):
    # Its limit on a prompt, which the size of its cache can lower.
    max_req_input_len: int
    auto_truncates: bool
    version: Version

    @property
    def input_limit(self) -> InputLimit:
        name = "the server's max_req_input_len"
        if self.version < _INCLUSIVE_FROM:
            return InputLimit(self.max_req_input_len - 1, f"{name}, less one")
        return InputLimit(self.max_req_input_len, name)


async def _signature(look: Look) -> object:
    """Give its models and its settings. It does not ask /health, which generates a token."""
    if not await look.owned_by("sglang"):
        return None
    return await look.model_lengths(), await _server_info(look)


async def _table(look: Look, identity: Identity) -> Server:
    counter = await identity.kept.learn("counter", partial(_tested_counter, look, identity))
    models = await look.model_lengths()
    model_len = look.least_length(*models.values())
    info = await _server_info(look)
    window_of = windows(models, model_len, input_limit=info.input_limit)
    most_with_output = info.max_req_input_len + _ROOM_FOR_OUTPUT
    tokenizing = Tokenizing(
        counter, lambda model: window_of(model)._replace(most_with_output=most_with_output)
    )
    cuts = Cuts.UNASKED if info.auto_truncates else Cuts.NEVER

    diagnoses = []
    if look.site.tokenizer:
        diagnoses.append(Diagnosis("note", "tokenizer", "--tokenizer is not used with SGLang"))
    if info.version > _NEWEST_TESTED:
        diagnoses.append(untested("SGLang", dotted(_NEWEST_TESTED)))
    return KIND.server(
        identity,
        models,
        SglangEndpoint(common.CHAT, read_chat, identity, cuts, tokenizing),
        SglangEndpoint(common.COMPLETIONS, read_completion, identity, cuts, tokenizing),
        *PASSED,
        model_len=model_len,
        tiny_count=("/tokenize", b'{"prompt": "ready"}'),
        diagnoses=tuple(diagnoses),
        limits={"max_input_len": info.input_limit},
        counter=counter,
    )


async def _tested_counter(look: Look, identity: Identity) -> ServerCounter:
    remote = RemoteTokenizer(look.site.client, look.origin, identity.facts)
    if not await remote.check():
        raise not_ready(f"SGLang's {look.origin}/tokenize does not count what it is sent")
    return ServerCounter(remote)


async def _server_info(look: Look) -> _ServerInfo:
    for path in "/server_info", "/get_server_info":
        answer = await look.get(path)
        length = answer.body.get("max_req_input_len")
        if isinstance(length, int):
            auto_truncates = bool(answer.body.get("allow_auto_truncate"))
            return _ServerInfo(length, auto_truncates, version_in(answer.body.get("version")))
    raise not_ready(
        f"SGLang's {look.origin}/server_info answered {answer.status}, with no max_req_input_len; "
        "if it wants a key, pass --upstream-api-key"
    )


KIND = Kind(
    "sglang",
    "SGLang",
    apis=(common.CHAT, common.COMPLETIONS, *(row.api for row in PASSED)),
    closed=("/generate", "/encode", "/classify", "/vertex_generate", "/invocations"),
    signature=_signature,
    table=_table,
)
