"""The hardware's warmup shapes or block size, from the settings or from Spyre's own variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from admission.config.settings import Lengths, Settings
from admission.core.errors import BadSetting
from admission.core.limits import Shape

_PROMPT_LENS = "VLLM_SPYRE_WARMUP_PROMPT_LENS"
_NEW_TOKENS = "VLLM_SPYRE_WARMUP_NEW_TOKENS"
_CONTINUOUS_BATCHING = "VLLM_SPYRE_USE_CB"
_POOLING_LENS = "SENDNN_INFERENCE_WARMUP_PROMPT_LENS"

# Spyre's own defaults.
_DEFAULT_SHAPE = Shape(prompt_length=64, new_tokens=20)
_BLOCK_SIZE = 64


@dataclass(frozen=True)
class Hardware:
    """What the accelerator allows. It has shapes, or a block size, or neither."""

    shapes: tuple[Shape, ...] = ()
    block_size: int | None = None
    pooling_len: int | None = None
    # Where the shapes or the block size came from.
    source: str = "default"
    pooling_source: str = _POOLING_LENS


def read_hardware(settings: Settings, env: Mapping[str, str] = os.environ) -> Hardware:
    """Read the hardware's limits. A setting wins over Spyre's variable for the same thing."""
    pooling_len = max(_lengths(env, _POOLING_LENS), default=None)
    if settings.block_size:
        return Hardware((), settings.block_size, pooling_len, settings.source_of("block_size"))
    shapes_given = settings.warmup_prompt_lens or settings.warmup_new_tokens
    if env.get(_CONTINUOUS_BATCHING, "").strip() == "1" and not shapes_given:
        return Hardware((), _BLOCK_SIZE, pooling_len, _CONTINUOUS_BATCHING)

    prompt_lens = settings.warmup_prompt_lens or _lengths(env, _PROMPT_LENS)
    new_tokens = settings.warmup_new_tokens or _lengths(env, _NEW_TOKENS)
    sources = []
    if prompt_lens:
        sources.append(_source(settings, "warmup_prompt_lens", _PROMPT_LENS))
    if new_tokens:
        sources.append(_source(settings, "warmup_new_tokens", _NEW_TOKENS))
    if not sources:
        return Hardware(pooling_len=pooling_len)
    if len(prompt_lens) > 1 and sources == [_PROMPT_LENS]:
        # Spyre itself starts so only with a pooling model, for which it reads no output lengths.
        return Hardware(pooling_len=max(prompt_lens), pooling_source=_PROMPT_LENS)

    prompt_lens = prompt_lens or (_DEFAULT_SHAPE.prompt_length,)
    new_tokens = new_tokens or (_DEFAULT_SHAPE.new_tokens,)
    source = " and ".join(sources)
    if len(prompt_lens) != len(new_tokens):
        raise BadSetting(
            f"{source}: --warmup-prompt-lens and --warmup-new-tokens pair by position, "
            f"but have {len(prompt_lens)} and {len(new_tokens)} values"
        )
    return Hardware(tuple(map(Shape, prompt_lens, new_tokens)), None, pooling_len, source)


def _source(settings: Settings, field: str, variable: str) -> str:
    return settings.source_of(field) if getattr(settings, field) else variable


def _lengths(env: Mapping[str, str], variable: str) -> tuple[int, ...]:
    if not env.get(variable):
        return ()
    try:
        return TypeAdapter[tuple[int, ...]](Lengths).validate_python(env[variable])
    except ValidationError:
        raise BadSetting(f"{variable}: expected positive integers separated by commas") from None
