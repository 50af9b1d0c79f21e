"""How vLLM's releases differ, in what matters to a count."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from admission.backends.base import Finding
from admission.counting.prompts import Chat
from admission.dialects import messages, responses
from admission.model import Api

OLDEST_PROMISED = 32


@dataclass(frozen=True)
class Release:
    # 32 for 0.32. None where /version does not say, as in a build from source.
    minor: int | None

    @classmethod
    def read(cls, version: object) -> Self:
        found = re.match(r"(\d+)\.(\d+)", str(version))
        minor = found and int(found[1]) * 1000 + int(found[2])
        return cls(minor if minor and minor > 1 else None)

    def before(self, minor: int) -> bool:
        return self.minor is not None and self.minor < minor

    @cached_property
    def is_old(self) -> bool:
        return self.before(OLDEST_PROMISED)

    @cached_property
    def cuts_for_output(self) -> bool:
        """Whether "cut to fit" makes room for the whole output limit."""
        return self.minor is None or self.before(32)

    def responses_support(self, weights: str) -> responses.Support:
        return responses.Support(
            custom_tools=not self.before(32),
            tool_search=None if self.minor is None else not self.before(35),
            runs_builtin_tools="gpt-oss" in weights.lower(),
        )

    def findings(self) -> tuple[Finding, ...]:
        text = (
            f"vLLM 0.{self.minor} is older than 0.{OLDEST_PROMISED}, the oldest that the counts "
            "are promised on; those known to differ are marked inexact"
        )
        return (Finding("note", "version", text),) if self.is_old else ()

    def miscounts(self, api: Api, prompt: object) -> bool:
        """Whether this release's counting routes are known to render otherwise than `api` does."""
        if not (self.is_old and isinstance(prompt, Chat)):
            return False
        request = prompt.request
        if api is messages.API:
            return self.before(22) or bool(request.get("thinking") or request.get("output_config"))
        if api is responses.API and (self.before(22) or (self.before(28) and request.get("tools"))):
            return True
        # Before 0.18, /tokenize leaves out images and the server's default template arguments.
        return self.before(18) or (self.before(22) and "reasoning_effort" in request)
