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
    shapes: tuple[Shape, ...] = ()
    block_size: int | None = None
    pooling_len: int | None = None
    # Where the shapes or the block size came from.
    source: str = "default"
    pooling_source: str = _POOLING_LENS


def read_hardware(settings: Settings, env: Mapping[str, str] = os.environ) -> Hardware:
    pooling_len = max(_lengths(env, _POOLING_LENS), default=None)
    if settings.block_size:
        return Hardware((), settings.block_size, pooling_len, settings.source_of("block_size"))
    shapes_given = settings.warmup_prompt_lens or settings.warmup_new_tokens
    if env.get(_CONTINUOUS_BATCHING, "").strip() == "1" and not shapes_given:
        return Hardware((), _BLOCK_SIZE, pooling_len, _CONTINUOUS_BATCHING)

    columns, sources = [], []
    for field, variable in ("warmup_prompt_lens", _PROMPT_LENS), ("warmup_new_tokens", _NEW_TOKENS):
        given = getattr(settings, field)
        columns.append(given or _lengths(env, variable))
        if columns[-1]:
            sources.append(settings.source_of(field) if given else variable)
    if not sources:
        return Hardware(pooling_len=pooling_len)
    if len(columns[0]) > 1 and sources == [_PROMPT_LENS]:
        # Spyre itself starts so only with a pooling model, for which it reads no output lengths.
        return Hardware(pooling_len=max(columns[0]), pooling_source=_PROMPT_LENS)
    prompt_lens = columns[0] or (_DEFAULT_SHAPE.prompt_length,)
    new_tokens = columns[1] or (_DEFAULT_SHAPE.new_tokens,)
    source = " and ".join(sources)
    if len(prompt_lens) != len(new_tokens):
        raise BadSetting(
            f"{source}: --warmup-prompt-lens and --warmup-new-tokens pair by position, "
            f"but have {len(prompt_lens)} and {len(new_tokens)} values"
        )
    return Hardware(tuple(map(Shape, prompt_lens, new_tokens)), None, pooling_len, source)


def _lengths(env: Mapping[str, str], variable: str) -> tuple[int, ...]:
    if not env.get(variable):
        return ()
    try:
        return TypeAdapter[tuple[int, ...]](Lengths).validate_python(env[variable])
    except ValidationError:
        raise BadSetting(f"{variable}: expected positive integers separated by commas") from None
