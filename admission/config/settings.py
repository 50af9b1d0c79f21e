"""Every setting: its type, its default and its help."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    BeforeValidator,
    ByteSize,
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
Origin = Annotated[str, AfterValidator(parse_origin)]
Key = Annotated[SecretStr, AfterValidator(_header_safe)]
Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Status = Annotated[
    Literal[400, 422], BeforeValidator(lambda given: {"400": 400, "422": 422}.get(str(given)))
]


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

    cap: Cap = _setting(32000, "TOKENS", "the longest prompt admitted, or auto")
    total_cap: Positive | None = _setting(
        None, "TOKENS", "the largest bill for one whole decision (default: the cap)"
    )
    max_model_len: Positive | None = _setting(
        None, "TOKENS", "the model's length, where the server reports none or a greater one"
    )
    tokenizer: str | None = _setting(
        None, "NAME", "count in-process with this hub name or folder; KServe needs it"
    )
    refusal_status: Status = _setting(
        422, "{422,400}", "status of a refusal for length; older clients act only on 400"
    )

    upstream: Origin = _setting(
        "http://127.0.0.1:18091",
        "URL",
        "the server directly behind: a shim, vLLM or KServe",
        validation_alias=AliasChoices("ADMIT_UPSTREAM", "ADMIT_UP"),
    )
    vllm: Origin | None = _setting(
        None, "URL", "where vLLM is (default: the shim's backend; without a shim, the upstream)"
    )
    upstream_api_key: Key | None = _setting(
        None, "KEY", "key for the servers behind; under --api-key it replaces the client's"
    )
    upstream_timeout: Seconds = _setting(600, "SECONDS", "how long a server may send nothing", gt=0)

    shim: Path | None = _setting(
        None, "FILE", "the shim's Python file, imported unmodified to render its prompts"
    )
    shim_config: Path | None = _setting(
        None, "FILE", "the shim's config (default: serve_config.json beside the shim)"
    )
    shim_context_slack: Whole = _setting(
        16, "TOKENS", "the SHIM_CONTEXT_SLACK that the shim runs with", ge=0
    )
    on_count_mismatch: Literal["withhold", "warn"] = _setting(
        "withhold", "{withhold,warn}", "what to do with an answer billed otherwise than counted"
    )

    warmup_prompt_lens: Annotated[Lengths | None, NoDecode] = _setting(
        None, "N,N", "warmup shapes' prompt lengths (default: VLLM_SPYRE_WARMUP_PROMPT_LENS)"
    )
    warmup_new_tokens: Annotated[Lengths | None, NoDecode] = _setting(
        None, "N,N", "their output lengths, by position (default: VLLM_SPYRE_WARMUP_NEW_TOKENS)"
    )
    block_size: Positive | None = _setting(
        None,
        "TOKENS",
        "the server rounds prompts up to whole blocks (default: 64 if VLLM_SPYRE_USE_CB=1)",
    )
    default_max_tokens: Positive | None = _setting(
        None, "TOKENS", "the output limit for requests that give none, room permitting"
    )
    excess_max_tokens: Literal["refuse", "clamp"] = _setting(
        "refuse", "{refuse,clamp}", "what to do with an output limit that does not fit"
    )

    logits_processor_pattern: re.Pattern[str] | None = _setting(
        None, "REGEX", "allow logits processors whose whole name matches (default: allow none)"
    )
    pass_: Annotated[Paths, NoDecode] = _setting(
        (), "PATH", "let this exact path through with no count; repeatable"
    )
    strict_routes: bool = _setting(False, "", "allow POSTs only to counted routes and --pass paths")
    shadow: bool = _setting(False, "", "a dry run: record each verdict, and enforce none")

    host: str = _setting("127.0.0.1", "ADDRESS", "address to listen on", min_length=1)
    port: Whole = _setting(18092, "PORT", "port to listen on", ge=0, le=65535)
    api_key: Key | None = _setting(
        None, "KEY", "require this key of clients, as a Bearer token or x-api-key"
    )
    max_body_bytes: Bytes = _setting("64MiB", "BYTES", "largest request body, decompressed")
    max_inflight: Positive = _setting(2048, "N", "most requests in progress")
    max_buffered_bytes: Bytes = _setting("512MiB", "BYTES", "most request bytes held in memory")
    drain_timeout: Seconds = _setting(25, "SECONDS", "how long requests may go on after SIGTERM")

    _sources: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def requires_key(self) -> bool:
        return self.api_key is not None

    def source_of(self, field: str) -> str:
        """The flag, variable or file that gave a field its value."""
        return self._sources.get(variable_of(field), "default")

    def with_sources(self, sources: dict[str, str]) -> Self:
        self._sources = sources
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.block_size and (self.warmup_prompt_lens or self.warmup_new_tokens):
            raise ValueError("--block-size and the warmup shapes exclude each other")
        if self.shim_config and not self.shim:
            raise ValueError("--shim-config needs --shim")
        return self
