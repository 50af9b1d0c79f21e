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

from admission.logs import Level


def flag_of(field: str) -> str:
    return "--" + field.rstrip("_").replace("_", "-")


def variable_of(field: str) -> str:
    return "ADMIT_" + field.rstrip("_").upper()


def parse_origin(text: str) -> str:
    url = URL(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("expected an address such as http://127.0.0.1:8000")
    if url.user or url.password:
        raise ValueError("give credentials with --upstream-api-key, not in the address")
    if url.path != "/" or url.query_string:
        raise ValueError(f"paths are forwarded as the client sends them; give only {url.origin()}")
    return str(url.origin())


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int) else value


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


Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Positive = Annotated[Whole, Field(gt=0)]
Cap = Annotated[Positive | Literal["auto"], WrapValidator(_cap)]
Lengths = Annotated[tuple[Positive, ...], BeforeValidator(_split_commas)]
Paths = Annotated[
    tuple[Annotated[str, AfterValidator(_rooted)], ...], BeforeValidator(_split_commas)
]
Pattern = Annotated[re.Pattern[str], WrapValidator(_pattern)]
Origin = Annotated[str, AfterValidator(parse_origin)]
Key = Annotated[SecretStr, AfterValidator(_header_safe)]
Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Status = Annotated[
    Literal[400, 422], BeforeValidator(lambda given: {"400": 400, "422": 422}.get(str(given)))
]


Keys = Annotated[
    tuple[Key, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
LogLevel = Annotated[Level, BeforeValidator(lambda given: str(given).lower())]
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
        "The address of the server directly behind the proxy.",
        validation_alias=AliasChoices("ADMIT_UPSTREAM", "ADMIT_UP"),
    )
    vllm: Origin | None = _setting(
        None, "URL", "The address of the vLLM behind a shim, if the shim's own report will not do."
    )
    upstream_api_key: Key | None = _setting(
        None, "KEY", "The key that the proxy sends to the server behind it."
    )
    upstream_timeout: Seconds = _setting(
        600, "SECONDS", "How long the server may send nothing before a request fails.", gt=0
    )

    cap: Cap = _setting(
        32000, "TOKENS", "The longest prompt to admit. With auto, only the server's limits apply."
    )
    total_cap: Positive | None = _setting(
        None, "TOKENS", "The most tokens that one decision may be billed. It is the cap if unset."
    )
    max_model_len: Positive | None = _setting(
        None, "TOKENS", "The model's context length, if the server reports none or a greater one."
    )
    tokenizer: str | None = _setting(
        None,
        "NAME",
        "Count in this process, with the tokenizer of this Hugging Face name or folder.",
    )
    refusal_status: Status = _setting(
        422, "{422,400}", "The HTTP status of a refusal for length. Some clients act only on 400."
    )

    shim: Path | None = _setting(
        None, "FILE", "The shim's Python file, which the proxy imports to render its prompts."
    )
    shim_config: Path | None = _setting(
        None, "FILE", "The config that the shim runs with, if not serve_config.json beside it."
    )
    shim_context_slack: Whole = _setting(
        16, "TOKENS", "The value of SHIM_CONTEXT_SLACK that the shim runs with.", ge=0
    )

    warmup_prompt_lens: Annotated[Lengths | None, NoDecode] = _setting(
        None, "N,N", "The prompt lengths of Spyre's warmup shapes, if Spyre's variable is not set."
    )
    warmup_new_tokens: Annotated[Lengths | None, NoDecode] = _setting(
        None, "N,N", "The output lengths of Spyre's warmup shapes, in the same order."
    )
    block_size: Positive | None = _setting(
        None, "TOKENS", "The size of the blocks to which the server rounds each prompt up."
    )
    default_max_tokens: Positive | None = _setting(
        None, "TOKENS", "The output limit to give a request that has none, if that much fits."
    )
    excess_max_tokens: Literal["refuse", "clamp"] = _setting(
        "refuse",
        "{refuse,clamp}",
        "Whether to refuse or to lower an output limit that does not fit.",
    )

    on_count_mismatch: Literal["withhold", "warn"] = _setting(
        "withhold", "{withhold,warn}", "Whether to withhold an answer whose bill suggests a cut."
    )
    logits_processor_pattern: Pattern | None = _setting(
        None, "REGEX", "Allow the logits processors whose whole name matches. None is otherwise."
    )
    pass_: Annotated[Paths, NoDecode] = _setting(
        (), "PATH", "Forward requests for this exact path with no count. It may be repeated."
    )
    strict_routes: bool = _setting(
        False, "", "Refuse every POST that is not to a counted route or to a --pass path."
    )
    shadow: bool = _setting(False, "", "Record what would be refused, but forward everything.")
    ledger: Path | None = _setting(
        None, "FILE", "Append a record of every request to this file, for the report command."
    )

    host: str = _setting("127.0.0.1", "ADDRESS", "The address to listen on.", min_length=1)
    port: Whole = _setting(18092, "PORT", "The port to listen on.", ge=0, le=65535)
    ssl_certfile: Path | None = _setting(None, "FILE", "Serve HTTPS with this PEM certificate.")
    ssl_keyfile: Path | None = _setting(
        None, "FILE", "The certificate's private key, if it is in a file of its own."
    )
    api_key: Annotated[Keys, NoDecode] = _setting(
        (), "KEY", "Require this key of clients. Repeat it to accept any of several."
    )
    # It holds keys, and a flag would show them to every user of the host.
    clients: dict[Annotated[str, Field(min_length=1)], NamedClient] = Field(default_factory=dict)
    max_body_bytes: Bytes = _setting("64MiB", "BYTES", "The largest request body, decompressed.")
    max_inflight: Positive = _setting(2048, "N", "The most requests that may be in progress.")
    max_buffered_bytes: Bytes = _setting(
        "512MiB", "BYTES", "The most memory that the requests in progress may hold."
    )
    drain_timeout: Seconds = _setting(25, "SECONDS", "How long requests may go on after SIGTERM.")
    log_level: LogLevel = _setting(
        "info", "{debug,info,warning,error}", "The least level of event to write to the log."
    )

    _sources: dict[str, str] = PrivateAttr(default_factory=dict)
    _overridden: tuple[str, ...] = PrivateAttr(())

    @property
    def overridden(self) -> tuple[str, ...]:
        """The fields that the config file sets in vain, since a flag or a variable does too."""
        return self._overridden

    @property
    def requires_key(self) -> bool:
        return bool(self.api_key or self.clients)

    def source_of(self, field: str) -> str:
        """The flag, variable or file that gave a field its value."""
        return self._sources.get(variable_of(field), "default")

    def with_sources(self, sources: dict[str, str], overridden: tuple[str, ...]) -> Self:
        self._sources, self._overridden = sources, overridden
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
