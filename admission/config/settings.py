"""Every setting: its type, its default and its help."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from yarl import URL

from admission.core.unread import Place
from admission.runtime.logs import Level


def flag_of(field: str) -> str:
    return "--" + field.rstrip("_").replace("_", "-")


def variable_of(field: str) -> str:
    return "ADMIT_" + field.rstrip("_").upper()


def parse_origin(text: str) -> str:
    """Read a server's address, which has a scheme, a host and a port, and no more."""
    url = URL(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("expected an address such as http://127.0.0.1:8000")
    if url.user or url.password:
        raise ValueError("give credentials with --upstream-api-key, not in the address")
    if url.path != "/" or url.query_string:
        raise ValueError(f"paths are forwarded as the client sends them; give only {url.origin()}")
    return str(url.origin())


def _split_commas(value: Any) -> Any:
    """Take "1,2", or one number, for a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    if isinstance(value, int):
        return [value]
    return value


def _split_each(value: Any) -> Any:
    """The same for a flag that is repeated, each of whose values may have commas."""
    if isinstance(value, list) and value:
        value = ",".join(map(str, value))
    return _split_commas(value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _status(value: Any) -> int | None:
    return {"400": 400, "422": 422}.get(str(value))


def _in_lower_case(value: Any) -> str:
    return str(value).lower()


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _cap(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("expected a number of tokens above 0, or auto") from None


def _pattern(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except (OverflowError, RecursionError):
        raise ValueError("the regular expression is too large") from None


def _rooted(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("a route starts with /")
    return path


def _header_safe(key: SecretStr) -> SecretStr:
    # A key read from a file often ends in a newline.
    text = key.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("a key is one or more printable ASCII characters")
    return SecretStr(text)


def _kept_in_range(number: int) -> int:
    """Any larger number also means no limit, but would overflow a float or a file's size."""
    return min(number, 2**53)


Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Positive = Annotated[Whole, Field(gt=0, lt=10**100), AfterValidator(_kept_in_range)]
Cap = Annotated[Positive | Literal["auto"], WrapValidator(_cap)]
Lengths = Annotated[tuple[Positive, ...], BeforeValidator(_split_commas)]
Paths = Annotated[
    tuple[Annotated[str, AfterValidator(_rooted)], ...], BeforeValidator(_split_commas)
]
Places = Annotated[tuple[Place, ...], BeforeValidator(_split_each)]
Pattern = Annotated[re.Pattern[str], WrapValidator(_pattern)]
Origin = Annotated[str, AfterValidator(parse_origin)]
Key = Annotated[SecretStr, AfterValidator(_header_safe)]
Bytes = Annotated[ByteSize, Field(gt=0, lt=10**100), AfterValidator(_kept_in_range)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Status = Annotated[Literal[400, 422], BeforeValidator(_status)]
Keys = Annotated[tuple[Key, ...], BeforeValidator(_as_list)]
LogLevel = Annotated[Level, BeforeValidator(_in_lower_case)]

# These say what is listened on and what is counted for, which a running proxy cannot change.
_NEED_A_RESTART = (
    "host",
    "port",
    "upstream",
    "vllm",
    "tokenizer",
    "shim",
    "shim_config",
    "shim_context_slack",
)


class NamedClient(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    key: Key
    cap: Cap | None = None
    # It may use the routes that change the server.
    admin: bool = False


def _setting(default: Any, metavar: str, text: str, **checks: Any) -> Any:
    return Field(default, title=metavar, description=text, **checks)


class Settings(BaseSettings):
    """Validated by variable name, whichever source a value came from."""

    model_config = SettingsConfigDict(
        alias_generator=AliasGenerator(validation_alias=variable_of),
        case_sensitive=True,
        env_ignore_empty=True,
        frozen=True,
    )

    upstream: Origin = _setting(
        "http://127.0.0.1:18091",
        "URL",
        "Address of the server directly behind the proxy",
        validation_alias=AliasChoices("ADMIT_UPSTREAM", "ADMIT_UP"),
    )
    upstream_api_key: Key | None = _setting(None, "KEY", "Key to send to the server")
    upstream_timeout: Seconds = _setting(600, "SECONDS", "Longest silence from the server", gt=0)

    cap: Cap = _setting("auto", "TOKENS", "Longest prompt, or auto for no cap; 32000 with --shim")
    agent: bool = _setting(False, "", "Settings that suit a coding agent")
    max_model_len: Positive | None = _setting(None, "TOKENS", "Context length, if none is reported")
    tokenizer: str | None = _setting(None, "NAME", "Hugging Face name, folder, or auto")
    refusal_status: Status = _setting(422, "{422,400}", "HTTP status of a refusal for length")

    on_count_mismatch: Literal["withhold", "warn"] = _setting(
        "withhold", "HOW", "For an answer that may be from a cut prompt: withhold or warn"
    )
    allow_unread: Annotated[Places, NoDecode] = _setting(
        (),
        "PLACE",
        f"Admit text that the model never sees in this place; repeatable: {', '.join(Place)}",
    )
    developer_as_system: bool = _setting(False, "", "Send unread developer messages as system")
    logits_processor_pattern: Pattern | None = _setting(None, "REGEX", "Logits processors to allow")
    pass_: Annotated[Paths, NoDecode] = _setting(
        (), "PATH", "Path to forward uncounted; repeatable"
    )
    strict_routes: bool = _setting(False, "", "Refuse all but reads, counted routes and --pass")
    shadow: bool = _setting(False, "", "Log what would be refused, but forward everything")
    ledger: Path | None = _setting(None, "FILE", "File that lists every request, for report")

    default_max_tokens: Positive | None = _setting(None, "TOKENS", "Output limit where none is set")
    min_output_tokens: Positive | None = _setting(
        None, "TOKENS", "Tokens that a prompt must leave for its answer"
    )
    excess_max_tokens: Literal["refuse", "clamp"] | None = _setting(
        None,
        "HOW",
        "For an output limit that does not fit: refuse, or clamp as on Ollama and llama.cpp",
    )

    shim: Path | None = _setting(None, "FILE", "The shim's Python file")
    shim_config: Path | None = _setting(None, "FILE", "The shim's config, if not beside it")
    shim_context_slack: Whole = _setting(16, "TOKENS", "The shim's SHIM_CONTEXT_SLACK", ge=0)
    vllm: Origin | None = _setting(None, "URL", "Address of the vLLM behind a shim")
    total_cap: Positive | None = _setting(None, "TOKENS", "Largest decision; the cap if unset")

    warmup_prompt_lens: Annotated[Lengths | None, NoDecode] = _setting(
        None, "N,N", "Prompt lengths of Spyre's shapes"
    )
    warmup_new_tokens: Annotated[Lengths | None, NoDecode] = _setting(
        None, "N,N", "Output lengths of Spyre's shapes"
    )
    block_size: Positive | None = _setting(None, "TOKENS", "Size of the blocks that prompts fill")

    host: str = _setting("127.0.0.1", "ADDRESS", "Address to listen on", min_length=1)
    port: Whole = _setting(18092, "PORT", "Port to listen on", ge=0, le=65535)
    ssl_certfile: Path | None = _setting(None, "FILE", "PEM certificate, to serve HTTPS")
    ssl_keyfile: Path | None = _setting(None, "FILE", "Its private key, if in a file of its own")
    api_key: Annotated[Keys, NoDecode] = _setting(
        (), "KEY", "Key that clients must send; repeatable"
    )
    # It holds keys, and a flag would show them to every user of the host.
    clients: dict[Annotated[str, Field(min_length=1)], NamedClient] = Field(default_factory=dict)
    max_body_bytes: Bytes = _setting("64MiB", "BYTES", "Largest request body, decompressed")
    max_inflight: Positive = _setting(2048, "N", "Most requests in progress")
    max_buffered_bytes: Bytes = _setting("512MiB", "BYTES", "Most memory that requests may hold")
    drain_timeout: Seconds = _setting(25, "SECONDS", "Time for requests to end after SIGTERM")
    log_level: LogLevel = _setting("info", "LEVEL", "debug, info, warning or error")

    _sources: dict[str, str] = PrivateAttr(default_factory=dict)
    _fields_in_file: tuple[str, ...] = PrivateAttr(())
    _overridden: tuple[str, ...] = PrivateAttr(())

    @property
    def overridden(self) -> tuple[str, ...]:
        """The fields that the config file sets in vain, since a flag or a variable does too."""
        return self._overridden

    @property
    def has_file_keys(self) -> bool:
        """Whether the config file sets anything."""
        return bool(self._fields_in_file)

    @property
    def requires_key(self) -> bool:
        return bool(self.api_key or self.clients)

    def source_of(self, field: str) -> str:
        """The flag, variable or file that gave a field its value."""
        return self._sources.get(variable_of(field), "default")

    def with_sources(
        self, sources: dict[str, str], fields_in_file: tuple[str, ...], overridden: tuple[str, ...]
    ) -> Self:
        """Note where the values came from. `sources` is by variable name."""
        self._sources = sources
        self._fields_in_file = fields_in_file
        self._overridden = overridden
        return self

    def live_part_over(self, running: "Settings") -> tuple[Self, list[str]]:
        """These settings as a running proxy can take them, and the changes that it cannot."""
        waiting = [
            name for name in _NEED_A_RESTART if getattr(self, name) != getattr(running, name)
        ]
        if bool(self.ssl_certfile) != bool(running.ssl_certfile):
            waiting += ["ssl_certfile", "ssl_keyfile"]
        if running.ledger and not self.ledger:
            waiting.append("ledger")
        # A file that was emptied, or caught half saved, must not let everyone in.
        if running.requires_key and not self.requires_key:
            waiting += [name for name in ("api_key", "clients") if getattr(running, name)]
        return self.model_copy(update={name: getattr(running, name) for name in waiting}), waiting

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.block_size and (self.warmup_prompt_lens or self.warmup_new_tokens):
            raise ValueError("--block-size and the warmup shapes exclude each other")
        if self.shim_config and not self.shim:
            raise ValueError("--shim-config needs --shim")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        keys = [client.key for client in self.clients.values()]
        for name, client in self.clients.items():
            if keys.count(client.key) > 1 or client.key in self.api_key:
                raise ValueError(f"the client {name!r} must have a key of its own")
        return self
