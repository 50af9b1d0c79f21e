"""How vLLM's releases differ, in what matters to a count."""

import re
from dataclasses import dataclass
from typing import Self

from admission.backends.probe import untested
from admission.core.jsonbody import JsonObject
from admission.core.server import Diagnosis
from admission.counting.readers import responses

OLDEST_PROMISED = 32
NEWEST_TESTED = 36
# The releases on which `make test-drift` has shown the copies of vLLM's translations right.
_SHOWN = (32, 35, 36)
_SHOWN_FOR_GPT_OSS = (35, 36)


@dataclass(frozen=True)
class Release:
    """The release that is running."""

    # 32 for 0.32. None where /version does not say, as in a build from source.
    minor: int | None
    # It serves gpt-oss, whose prompts it renders with no chat template.
    is_harmony: bool
    # It has Mistral's own tokenizer, which needs no chat template either.
    is_mistral: bool = False

    @classmethod
    def read(cls, version: object, is_harmony: bool, is_mistral: bool = False) -> Self:
        """Read what /version gave."""
        numbers = re.match(r"(\d+)\.(\d+)", str(version))
        if numbers is None:
            return cls(None, is_harmony, is_mistral)
        minor = int(numbers[1]) * 1000 + int(numbers[2])
        is_built_from_source = minor <= 1  # such a build calls itself 0.0 or 0.1
        return cls(None if is_built_from_source else minor, is_harmony, is_mistral)

    def before(self, minor: int) -> bool:
        return self.minor is not None and self.minor < minor

    def since(self, minor: int) -> bool | None:
        """Whether it is that release or a later one. It is None if that is not known."""
        return None if self.minor is None else self.minor >= minor

    @property
    def is_shown(self) -> bool:
        """Whether the copies have been shown right for this release and its renderer."""
        if self.is_mistral:
            return False
        return self.minor in (_SHOWN_FOR_GPT_OSS if self.is_harmony else _SHOWN)

    @property
    def counts_images_in_messages(self) -> bool:
        """Before 0.36, count_tokens marks an image as sent, so the engine would never get it."""
        return bool(self.since(36))

    @property
    def is_old(self) -> bool:
        return self.before(OLDEST_PROMISED)

    @property
    def cuts_for_output(self) -> bool:
        """Whether "cut to fit" makes room for the whole output limit."""
        return self.minor is None or self.before(32)

    @property
    def shows_prompts(self) -> bool:
        """Before 0.35, /tokenize renders gpt-oss's chats otherwise than they run."""
        return not (self.is_harmony and self.before(35))

    def responses_support(self) -> responses.Support:
        return responses.Support(
            custom_tools=not self.before(32),
            tool_search=self.since(35),
            multi_agent=self.since(36),
            is_harmony=self.is_harmony,
        )

    def diagnoses(self) -> tuple[Diagnosis, ...]:
        """Give `doctor`'s note on a release outside those that were tested."""
        if self.minor and self.minor > NEWEST_TESTED:
            return (untested("vLLM", f"0.{NEWEST_TESTED}"),)
        if not self.is_old:
            return ()
        text = (
            f"vLLM 0.{self.minor} is older than 0.{OLDEST_PROMISED}, the oldest that the counts "
            "are promised on; those known to differ are marked inexact"
        )
        return (Diagnosis("note", "version", text),)

    def miscounts_chat(self, request: JsonObject) -> bool:
        """Before 0.18, /tokenize leaves out images and the server's default template arguments."""
        return self.before(18) or (self.before(22) and "reasoning_effort" in request)

    def miscounts_responses(self, request: JsonObject) -> bool:
        return self.before(22) or (self.before(28) and bool(request.get("tools")))

    def miscounts_messages(self, request: JsonObject) -> bool:
        thinks = request.get("thinking") or request.get("output_config")
        return self.before(22) or (self.is_old and bool(thinks))
