"""What `report` found in a run, as data and in sentences."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

from admission.core.errors import BadSetting
from admission.core.jsonbody import JsonObject
from admission.proof.ledger import sizes
from admission.proof.ledger.comparison import FAILURES, Comparison, Failure
from admission.proof.ledger.outcomes import Outcomes, RefusedRequest
from admission.proof.ledger.sizes import Bin

LABELS = {
    "whole": "Answered whole",
    "unchecked": "Answered on an inexact count, with no usage to confirm it",
    "refused": "Refused",
    "unanswered": "Never answered",
    "shadowed": "Forwarded under --shadow, though they would have been refused",
    "uncounted": "Forwarded with no count",
    "mismatched": "Reported by the server at another size than was counted",
}
# A pile is this many prompts of one size, this share of all, and this many times its neighbours.
_PILE_LEAST, _PILE_SHARE, _PILE_HEIGHT = 5, 0.01, 5
_NEIGHBOURS = 5


@dataclass(frozen=True)
class Report:
    run: Outcomes
    against: Comparison | None

    @classmethod
    def of(cls, run: Outcomes, compared: Comparison | None) -> Self:
        """With no comparison, the one that `run` left in the ledger stands."""
        stored = [line["comparison"] for line in run.commands if line["comparison"]]
        try:
            kept = [Comparison.from_json(one or {}) for one in stored]
        except ValueError:
            raise BadSetting("the ledger's `command` line is damaged") from None
        # Of several, one that failed is never hidden.
        worst = max(kept, key=lambda one: (not one.records, len(one.failures)), default=None)
        covered = {line["run"] for line in run.commands if line["comparison"]}
        has_others = any(one.prompts and name not in covered for name, one in run.runs.items())
        if has_others and worst and worst.records and not worst.failures:
            worst = None  # it vouches only for its own run
        return cls(run, compared or worst)

    @cached_property
    def tally(self) -> dict[str, int]:
        found = self.run.tally()
        return {name: found[name] for name in LABELS}

    @cached_property
    def sizes(self) -> Counter[int]:
        return self.run.sizes()

    @cached_property
    def refusals(self) -> list[RefusedRequest]:
        return self.run.refusals()

    @property
    def unread(self) -> dict[str, int]:
        return {place: len(keys) for place, keys in sorted(self.run.unread.items())}

    @property
    def remarks(self) -> dict[str, int]:
        written = self.run.hit_written_limit
        return {
            "Whole answers that the server's reported usage confirmed": self.run.confirmed(),
            "Answers that stopped at their output limit": self.run.hit_output_limit,
            **({"Of those, at a limit that the proxy wrote": written} if written else {}),
            **{f"Prompts with unread text in `{place}`": n for place, n in self.unread.items()},
        }

    @cached_property
    def gaps(self) -> list[str]:
        return [gap for run in self.run.runs.values() for gap in run.gaps()]

    @property
    def is_open(self) -> bool:
        return any(run.end is None for run in self.run.runs.values())

    @property
    def failed_commands(self) -> list[str]:
        return [
            f"{one['program']} exited {one['status']}"
            for one in self.run.commands
            if one["status"] != 0
        ]

    @property
    def is_whole(self) -> bool:
        prompts, against = sum(self.tally.values()), self.against
        if self.gaps or self.failed_commands or not prompts:
            return False
        if not against:
            return prompts == self.tally["whole"]
        # If every record arrived, then the requests that were never read were sent again.
        all_whole = prompts - self.run.bodies_unseen == self.tally["whole"]
        return all_whole and against.records > 0 and not (against.failures or against.cut_runs)

    @property
    def verdict(self) -> str:
        prompts, whole = sum(self.tally.values()), self.tally["whole"]
        said = f"{whole:,} of {prompts:,} distinct prompts were answered whole"
        if against := self.against:
            arrived = against.records - len(against.failures)
            joined = "but only" if against.failures and whole == prompts else "and"
            said += f", {joined} {arrived:,} of the data set's {against.records:,} records"
        said = said if prompts else "the ledger holds no request"
        first = f"This run was {'whole' if self.is_whole else 'not whole'}: {said}."
        return " ".join([first, *self._caveats()])

    @property
    def each_run(self) -> list[str]:
        """Figures for each process of the proxy, if several had requests."""
        runs = sorted(
            (one for one in self.run.runs.values() if one.prompts), key=lambda one: one.started
        )
        lines = []
        for run in runs if runs[1:] else ():
            said = f"{run.name}, {run.started[:19]}: {run.whole:,} of {run.prompts:,} prompts whole"
            if self.against and (figures := self.against.runs.get(run.name)):
                said += f", {figures[0]:,} records whole, {figures[1]:,} prompts match no record"
            lines.append(said)
        return lines

    def _caveats(self) -> Iterator[str]:
        yield from (f"The command failed: {one}." for one in self.failed_commands)
        if self.gaps:
            yield "Lines of the ledger are missing."
        if self.is_open:
            yield "The ledger is open: the proxy may still be running, or was killed."
        if not (against := self.against):
            yield "Cuts made by the client were not looked for; give --against for that."
            return
        if against.unmatched:
            yield f"Prompts that match no record: {against.unmatched:,}."
            if any(failure.outcome == "absent" for failure in against.failures):
                yield "They may be the missing records, cut to a limit of the client's own."
        yield from (
            f"Run {name} sent other prompts in place of some records." for name in against.cut_runs
        )
        if against.proves == "records":
            yield "This proves the records, and not the instructions or examples around them."

    @property
    def cap(self) -> int | str | None:
        return self.run.settings[-1]["limits"].get("cap") if self.run.settings else None

    @property
    def histograms(self) -> list[tuple[str, list[Bin]]]:
        """One of all the prompts, and one for each client that has a cap of its own."""
        length = self.run.settings[-1]["limits"].get("max_model_len") if self.run.settings else None
        clients = self.run.client_sizes.items()
        groups = [("Prompt sizes", self.sizes, self.cap)] + [
            (f"Prompt sizes of {name}", own, self.run.client_caps[name])
            for name, own in clients
            if name in self.run.client_caps
        ]
        made = []
        for title, found, cap in (group for group in groups if group[1]):
            named = [(cap, "the cap"), (length, "the model's length")]
            limits = [(size, name) for size, name in named if isinstance(size, int) and size > 0]
            limit, name = min(limits, key=lambda one: one[0], default=(None, ""))
            against = f", against {name} of {limit:,} tokens" if limit else ""
            made.append((title + against, sizes.on_their_own_scale(found, limit)))
        return made

    @property
    def warnings(self) -> list[str]:
        found = list(self.against.warnings) if self.against else []
        if not (self.against and self.against.proves == "prompts") and (pile := self._pile()):
            found.append(
                f"{self.sizes[pile]:,} prompts pile up at exactly {pile} tokens. The client may "
                "have cut them to that length before it sent them; check with --against."
            )
        if (
            self.against
            and self.against.records == len(self.against.failures) > 0 < self.tally["whole"]
        ):
            found.append(
                "No prompt matches a record. If the client adds examples, choices or a system "
                "message, use `run` with --field, or give --against lm-eval's --log_samples output."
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
            "failures": list(map(asdict, self.against.failures)) if self.against else None,
            "unmatched": self.against.unmatched if self.against else None,
            "proves": self.against.proves if self.against else None,
            "hit_written_limit": self.run.hit_written_limit,
            "open": self.is_open,
            "gaps": self.gaps,
            "runs": self.each_run,
            "verdict": self.verdict,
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


def describe_refusal(refused: RefusedRequest) -> str:
    size = f", {refused.tokens} tokens" if refused.tokens else ""
    over = f", {refused.over} over the limit of {refused.limit}" if refused.over else ""
    return f"request {refused.id}: {refused.code}{size}{over}"


def describe_failure(failure: Failure) -> str:
    share = f" ({failure.share:.0%})" if failure.share else ""
    return f"{str(failure.id)[:200]}: {FAILURES.get(failure.outcome)}{share}"


def describe_settings(settings: JsonObject) -> str:
    models = ", ".join(
        f"{name} ({length} tokens)" if length else name
        for name, length in settings["models"].items()
    )
    server, cap = settings["server"], settings["limits"].get("cap")
    return f"The server was {server}, with {models or 'no model listed'}. The cap was {cap}."
