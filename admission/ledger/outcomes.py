"""What became of each distinct prompt of a run, gathered from its ledgers in little memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from admission.core.count import LOOSE
from admission.core.jsonbody import JsonObject
from admission.ledger.fingerprint import IDS
from admission.ledger.format import RequestLine, ResultLine, RunLine
from admission.ledger.reader import Reader

# What can befall a prompt. Of all that befell it, the first in this order is its outcome: an
# answer that cannot be trusted spoils it for good, and a whole one mends a refusal.
OUTCOMES = ("shadowed", "uncounted", "mismatched", "unchecked", "whole", "refused", "unanswered")
_SHADOWED, _UNCOUNTED, _MISMATCHED, _UNCHECKED, _WHOLE, _REFUSED, _UNANSWERED, _CONFIRMED = (
    1 << n for n in range(8)
)
# A prompt's size is kept above those bits, in one integer.
_SIZE_SHIFT = 8
_MOST_REFUSALS_KEPT = 10_000


@dataclass(frozen=True, slots=True)
class Refused:
    id: str
    code: str | None
    tokens: int | None
    limit: int | None
    over: int | None


class _Sent(NamedTuple):
    keys: Sequence[int]
    total: int
    exact: bool


class Outcomes:
    def __init__(self) -> None:
        self.requests = self.inexact = self.hit_output_limit = self.torn_lines = 0
        # Requests that failed before their bodies were read, as in an overload.
        self.unread = 0
        self.has_token_ids = False
        # Each distinct server and set of limits that was in force, in order.
        self.settings: list[JsonObject] = []
        self.first_time = self.last_time = ""
        self._prompts: dict[int, int] = {}
        # The prompts that were forwarded with unread text, by its place.
        self.unread_places = defaultdict[str, set[int]](set)
        self._refusals: dict[int, Refused] = {}
        # Rotation can part a request from its result, and files can be given in any order.
        self._awaiting: dict[tuple[str, int], _Sent] = {}
        self._early: dict[tuple[str, int], ResultLine] = {}

    @classmethod
    def read(cls, names: Iterable[str]) -> "Outcomes":
        self, reader = cls(), Reader()
        for line in (line for name in names for line in reader.lines(name)):
            try:
                if line["type"] == "request":
                    self._add_request(line)
                elif line["type"] == "result":
                    self._add_result(line)
                elif line["type"] == "run":
                    self._add_run(line)
            except (AttributeError, KeyError, TypeError, ValueError):
                raise reader.damaged() from None
        self.torn_lines = reader.torn
        return self

    def tally(self) -> dict[str, int]:
        found = Counter(_outcome(state % (1 << _SIZE_SHIFT)) for state in self._prompts.values())
        return {name: found[name] for name in OUTCOMES}

    def confirmed(self) -> int:
        """How many of the whole prompts had a bill that agreed with their count."""
        return sum(
            self._is(key, "whole") for key, state in self._prompts.items() if state & _CONFIRMED
        )

    def sizes(self) -> Counter[int]:
        """How many prompts there are of each size. One that was never counted has none."""
        found = Counter(state >> _SIZE_SHIFT for state in self._prompts.values())
        del found[0]
        return found

    def refusals(self) -> list[Refused]:
        """Those that no retry mended, the furthest over first."""
        standing = (one for key, one in self._refusals.items() if self._is(key, "refused"))
        return sorted(standing, key=lambda one: -(one.over or 0))

    def is_whole(self, fingerprint: str) -> bool:
        return self._is(_key(fingerprint), "whole")

    def _is(self, key: int, outcome: str) -> bool:
        return key in self._prompts and _outcome(self._prompts[key] % (1 << _SIZE_SHIFT)) == outcome

    def _add_run(self, line: RunLine) -> None:
        shown: JsonObject = {"server": line["server"], "models": dict(line["models"])}
        shown |= {"limits": dict(line["limits"]), "shadow": line["shadow"]}
        if line["server"] and shown not in self.settings:
            self.settings.append(shown)

    def _add_request(self, line: RequestLine) -> None:
        self.requests += 1
        self.inexact += line["exact"] is False and line["verdict"] != "refused"
        self.first_time = min(self.first_time or line["time"], line["time"])
        self.last_time = max(self.last_time, line["time"])
        # A body that was never read is a prompt that nothing can show to have been sent again.
        keys = [_key(one) for one in line["prompts"]] or [-self.requests]
        self.unread += not line["prompts"] and line["verdict"] != "refused"
        self.has_token_ids |= any(one.startswith(IDS) for one in line["prompts"])
        sizes = line["tokens"]
        if len(sizes) != len(keys):
            sizes = [max(sizes, default=0)] * len(keys)
        mark = {"refused": _REFUSED, "shadowed": _SHADOWED}.get(line["verdict"], _UNANSWERED)
        for key, size in zip(keys, sizes, strict=True):
            state = self._prompts.get(key, 0)
            size_bits = max(size, state >> _SIZE_SHIFT) << _SIZE_SHIFT
            self._prompts[key] = size_bits | state % (1 << _SIZE_SHIFT) | mark
        if mark == _REFUSED and len(self._refusals) < _MOST_REFUSALS_KEPT:
            size, over = max(sizes), (line.get("limit"), line.get("over"))
            refused = Refused(line["id"], line.get("code"), size or None, *over)
            self._refusals[keys[sizes.index(size)]] = refused
        if line["verdict"] in ("admitted", "shadowed", "forwarded"):
            for place in line.get("unread", ()):
                self.unread_places[str(place)].update(keys)
            if line["verdict"] == "forwarded":
                self._mark(keys, _UNCOUNTED)
            self._awaiting[line["run"], line["n"]] = _Sent(
                keys, line["total"] or 0, bool(line["exact"])
            )
            if result := self._early.pop((line["run"], line["n"]), None):
                self._add_result(result)

    def _add_result(self, line: ResultLine) -> None:
        if (sent := self._awaiting.pop((line["run"], line["n"]), None)) is None:
            self._early[line["run"], line["n"]] = line
            return
        keys, billed = sent.keys, line["billed"] or 0
        self.hit_output_limit += line["hit_output_limit"]
        if line["mismatch"]:
            self._mark(keys, _MISMATCHED)
        elif line["verdict"] in ("shadowed", "refused"):
            self._mark(keys, _SHADOWED if line["verdict"] == "shadowed" else _REFUSED)
        elif line["verdict"] == "admitted" and line["answered"]:
            # Where the line does not say, a bill confirms a count that it is not far below.
            least = sent.total - (0 if sent.exact else LOOSE.below * len(keys))
            confirmed = line.get("confirmed", billed >= max(least, 1))
            self._mark(
                keys, _WHOLE | _CONFIRMED if confirmed else _WHOLE if sent.exact else _UNCHECKED
            )

    def _mark(self, keys: Sequence[int], mark: int) -> None:
        for key in keys:
            self._prompts[key] |= mark


def _key(fingerprint: str) -> int:
    return int(fingerprint.removeprefix(IDS), 16)


@cache
def _outcome(marks: int) -> str:
    return next(name for bit, name in enumerate(OUTCOMES) if marks >> bit & 1)
