"""One wire format, such as OpenAI's chat API. Several kinds of server may have the same one."""

from collections.abc import Callable
from dataclasses import dataclass

from admission.core.count import Count
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject


@dataclass(frozen=True, eq=False)
class Api:
    """An API's paths, where its texts and its usage are, and the shape of its errors."""

    # Its usual path. It is one of a fixed few, so that it can label a metric.
    name: str
    # Makes an error's body, from the refusal, its HTTP status and the count.
    envelope: Callable[[Refusal, int, Count], JsonObject]
    # Each matches the end of a path, or with a final *, its start. Without any, the name does.
    patterns: tuple[str, ...] = ()
    # The fields of a request that hold its texts. apis/fields.py says what each one is.
    text_fields: tuple[str, ...] = ()
    # A request is a conversation, which a server translates before its template sees it.
    is_conversation: bool = False
    # The smallest request that runs, for `doctor`.
    sample: JsonObject | None = None

    # An answer has one of these keys, or reports its usage.
    answer_keys: tuple[str, ...] = ("choices",)
    # The key under which a reply reports the prompt's tokens.
    usage_key: str = "usage"
    # Adds the proxy's counts to a reply that was held back to be checked.
    add_counts: Callable[[bytes, Count], bytes] | None = None
    # Changes a parsed reply or event to say that the answer stopped at its output limit.
    mark_stop: Callable[[JsonObject], None] | None = None
    # Further headers that must repeat the request's id.
    id_headers: tuple[str, ...] = ()

    # Makes a stream's last event of an error's body. None if the API has no streams.
    error_event: Callable[[JsonObject], bytes] | None = None
    # The status of a request that is not valid.
    invalid_status: int = 400
    # Its clients work out how much history to drop from the size in a refusal.
    needs_true_size: bool = False
    # A sentence on what the proxy needs in order to count it, for where it is closed.
    advice_if_closed: str = ""

    runs_prompts: bool = True
    # The methods with which it changes the server, as by loading a model or emptying a cache.
    manages_by: tuple[str, ...] = ()
    # Its bodies are files of any size, which are passed on as they arrive.
    uploads: bool = False

    @property
    def paths(self) -> tuple[str, ...]:
        return self.patterns or (self.name,)
