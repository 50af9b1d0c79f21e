"""The command that `run` starts, with every client in it pointed at the proxy."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.runtime import system

# Inspect reads the last three, for any provider, for `vllm/` and for `openai-api/proxy/`.
_WITH_V1 = (
    "OPENAI_BASE_URL",
    "OPENAI_API_BASE",
    "INSPECT_EVAL_MODEL_BASE_URL",
    "VLLM_BASE_URL",
    "PROXY_BASE_URL",
)
_BARE = ("ANTHROPIC_BASE_URL", "OLLAMA_HOST", "OLLAMA_API_BASE", "TYPESAFE_BASE_URL")
# The SDKs do not start without one.
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "TYPESAFE_API_KEY", "VLLM_API_KEY", "PROXY_API_KEY")
# With the server's key a command could go around the proxy, and with the others act as any client.
_PROXYS_KEYS = ("ADMIT_UPSTREAM_API_KEY", "ADMIT_API_KEY", "ADMIT_CLIENTS")


@dataclass
class Child:
    """A command, and its environment."""

    command: list[str]
    env: dict[str, str]

    @classmethod
    def through(cls, url: str, command: Sequence[str], settings: Settings) -> Self:
        """Point a command at the proxy, which listens at `url`."""
        env = {name: value for name, value in os.environ.items() if name not in _PROXYS_KEYS}
        for name in _KEYS:
            if settings.api_key:
                env[name] = settings.api_key[0].get_secret_value()
            else:
                env.setdefault(name, "unused")
        env |= dict.fromkeys(_WITH_V1, f"{url}/v1")
        env |= dict.fromkeys(_BARE, url)
        # A web proxy could not reach this machine's loopback.
        exempt = env.get("no_proxy") or env.get("NO_PROXY")
        exempt = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
        env |= dict.fromkeys(("NO_PROXY", "no_proxy"), exempt)
        return cls([word.replace("{url}", url) for word in command], env)

    async def run(self) -> int:
        """Run it, and give its exit status, or 128 plus the number of a signal that ended it."""
        program, *arguments = self.command
        try:
            with system.child([shutil.which(program) or program, *arguments], self.env) as process:
                status = await asyncio.to_thread(process.wait)
        except OSError as error:
            raise BadSetting(f"cannot run {program}: {error.strerror}") from None
        return status if status >= 0 else 128 - status
