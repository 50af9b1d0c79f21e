"""What `report` found in a run, as data and in sentences."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from admission.core.jsonbody import JsonObject
from admission.ledger import sizes
from admission.ledger.outcomes import Outcomes, Refused

LABELS = {
    "whole": "Answered whole",
    "unchecked": "Answered on an inexact count, with no usage to confirm it",
    "refused": "Refused",
    "unanswered": "Never answered",
    "shadowed": "Forwarded under --shadow, though they would have been refused",
    "uncounted": "Forwarded with no count",
    "mismatched": "Billed otherwise than counted",
}
# A pile is this many prompts of one size, this share of all, and this many times its neighbours.
_PILE_LEAST, _PILE_SHARE, _PILE_HEIGHT = 5, 0.01, 5
_NEIGHBOURS = 5


@dataclass
class Comparison:
    """A run, held against its data set."""

    records: int = 0
    # A record's id, or its number where it has none.
    missing: list[Any] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Findings:
    run: Outcomes
    against: Comparison | None

    @cached_property
    def tally(self) -> dict[str, int]:
        found = self.run.tally()
        return {name: found[name] for name in LABELS}

    @cached_property
    def sizes(self) -> Counter[int]:
        return self.run.sizes()

    @cached_property
    def refusals(self) -> list[Refused]:
        return self.run.refusals()

    @property
    def unread(self) -> dict[str, int]:
        return {place: len(keys) for place, keys in sorted(self.run.unread_places.items())}

    @property
    def remarks(self) -> dict[str, int]:
        return {
            "Whole answers that the server's reported usage confirmed": self.run.confirmed(),
            "Answers that stopped at their output limit": self.run.hit_output_limit,
            **{f"Prompts with unread text in `{place}`": n for place, n in self.unread.items()},
        }

    @property
    def is_whole(self) -> bool:
        prompts = sum(self.tally.values())
        if not self.against:
            return 0 < prompts == self.tally["whole"]
        # If every record arrived, then the requests that were never read were sent again.
        return prompts - self.run.unread == self.tally["whole"] and not self.against.missing

    @property
    def verdict(self) -> str:
        prompts, whole = sum(self.tally.values()), self.tally["whole"]
        if not prompts:
            return "This run was not whole: the ledger holds no request."
        said = f"{whole:,} of {prompts:,} distinct prompts were answered whole"
        if against := self.against:
            arrived = against.records - len(against.missing)
            said += f", and {arrived:,} of the data set's {against.records:,} records"
        return f"This run was {'whole' if self.is_whole else 'not whole'}: {said}."

    @property
    def cap(self) -> int | str | None:
        return self.run.settings[-1]["limits"].get("cap") if self.run.settings else None

    @property
    def scale(self) -> tuple[int, str]:
        """The limit that the sizes are drawn against, and its name."""
        length = self.run.settings[-1]["limits"].get("max_model_len") if self.run.settings else None
        named = [(self.cap, "the cap"), (length, "the model's length")]
        limits = [(size, name) for size, name in named if isinstance(size, int) and size > 0]
        return min(
            limits, key=lambda one: one[0], default=(max(self.sizes, default=1), "the longest")
        )

    @property
    def warnings(self) -> list[str]:
        found = list(self.against.warnings) if self.against else []
        if not self.against and (pile := self._pile()):
            found.append(
                f"{self.sizes[pile]:,} prompts pile up at exactly {pile} tokens. The client may "
                "have cut them to that length before it sent them; check with --against."
            )
        if self.run.inexact:
            found.append(f"Requests that were forwarded on an inexact count: {self.run.inexact:,}.")
        if self.run.torn_lines:
            found.append(f"Lines of the ledger that were cut short: {self.run.torn_lines}.")
        return found

    def as_json(self) -> JsonObject:
        return {
            "ok": self.is_whole,
            "requests": self.run.requests,
            "prompts": sum(self.tally.values()),
            **self.tally,
            "confirmed": self.run.confirmed(),
            "hit_output_limit": self.run.hit_output_limit,
            "unread": self.unread,
            "refusals": [asdict(one) for one in self.refusals],
            "sizes": sizes.percentiles(self.sizes),
            "cap": self.cap,
            "records": self.against.records if self.against else None,
            "missing": self.against.missing if self.against else None,
            "warnings": self.warnings,
            "settings": self.run.settings,
        }

    def _pile(self) -> int | None:
        """A client that cuts leaves nothing longer, so even a low pile at the top counts."""
        if not self.sizes:
            return None
        for size in max(self.sizes), self.sizes.most_common(1)[0][0]:
            near = sum(
                self.sizes[size + step] + self.sizes[size - step]
                for step in range(1, _NEIGHBOURS + 1)
            )
            many = max(_PILE_LEAST, _PILE_HEIGHT * near / _NEIGHBOURS)
            if size != max(self.sizes):
                many = max(many, _PILE_SHARE * self.sizes.total())
            if self.sizes[size] >= many:
                return size
        return None


def describe_refusal(refused: Refused) -> str:
    size = f", {refused.tokens} tokens" if refused.tokens else ""
    over = f", {refused.over} over the limit of {refused.limit}" if refused.over else ""
    return f"request {refused.id}: {refused.code}{size}{over}"


def describe_settings(settings: JsonObject) -> str:
    models = ", ".join(
        f"{name} ({length} tokens)" if length else name
        for name, length in settings["models"].items()
    )
    server, cap = settings["server"], settings["limits"].get("cap")
    return f"The server was {server}, with {models or 'no model listed'}. The cap was {cap}."
