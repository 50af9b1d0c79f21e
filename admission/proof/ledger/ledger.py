"""What the lines of some ledger files add up to. Nothing is judged here."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from admission.apis.fingerprint import IDS
from admission.core.count import LOOSE
from admission.core.jsonbody import JsonObject
from admission.proof.ledger.format import Line, RequestLine, ResultLine, RunLine
from admission.proof.ledger.prompts import Outcome, Prompt, Sighting
from admission.proof.ledger.reader import Reader
from admission.proof.ledger.runs import Run

# Stands for the model of a request that names none, as all do in versions 1 and 2.
UNNAMED = ""
# Begins what stands for the fingerprint of a body that was never read.
UNREAD_BODY = "unread"
_MOST_REFUSALS_KEPT = 10_000
_FORWARDED = ("admitted", "shadowed", "forwarded")
# What a request's own line settles. The rest depends on its result.
_OUTCOME_OF_VERDICT = {
    "refused": Outcome.REFUSED,
    "shadowed": Outcome.SHADOWED,
    "forwarded": Outcome.UNCOUNTED,
}


@dataclass(frozen=True, slots=True)
class RefusedRequest:
    id: str
    code: str | None
    tokens: int | None
    limit: int | None
    over: int | None


class _Sent(NamedTuple):
    """A request that was forwarded, and whose result has not been read yet."""

    line: RequestLine
    prompts: list[Prompt]


class Ledger:
    """The runs, the models and the prompts of one ledger file, or of several together."""

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        # For each model, its prompts by their fingerprints.
        self.models = defaultdict[str, dict[str, Prompt]](dict)
        # The models for which the server has answered 404.
        self.not_found: set[str] = set()
        # The longest prompt of each refused request, by its model and fingerprint.
        self.refusals: dict[tuple[str, str], RefusedRequest] = {}
        self.requests = 0
        self.inexact_requests = 0
        self.torn_lines = 0
        # Each distinct server and set of limits that was in force, in order.
        self.settings: list[JsonObject] = []
        self.proxy_versions: set[str] = set()
        self.first_time = ""
        self.last_time = ""
        # The fingerprints of the prompts that were forwarded with unread text, by its place.
        self.unread = defaultdict[str, set[str]](set)
        # The sizes of each named client's prompts, and its own cap if it has one.
        self.client_sizes = defaultdict[str, Counter[int]](Counter)
        self.client_caps: JsonObject = {}

        # Where `run` has searched the prompts: the record in each, by the prompt's fingerprint.
        self.was_searched = False
        self.sightings: dict[str, Sighting] = {}
        self.embedded: set[str] = set()

        # Rotation can part a request from its result, and files can be given in any order.
        self._awaiting: dict[tuple[str, int], _Sent] = {}
        self._early_results: dict[tuple[str, int], ResultLine] = {}

    @classmethod
    def read(cls, names: Iterable[str]) -> Self:
        """Read some files, in any order."""
        ledger = cls()
        reader = Reader()
        for name in names:
            for line in reader.lines(name):
                ledger.add(line)
        ledger.torn_lines = reader.torn_lines
        ledger.settle_unnamed_model()
        return ledger

    def add(self, line: Line) -> None:
        """Take in one line."""
        run = self.runs.get(line["run"])
        if run is None:
            run = self.runs[line["run"]] = Run(line["run"], line["version"])
        if line["type"] == "request":
            is_new = run.requests.add(line["n"])  # a file may be given twice
            if is_new:
                self._add_request(line, run)
        elif line["type"] == "result":
            self._add_result(line, run)
        elif line["type"] == "run":
            self._add_run(line, run)
        elif line["type"] == "end":
            run.end = line
            run.has_a_command |= bool(line.get("commands"))
        else:
            run.command = line

    def settle_unnamed_model(self) -> None:
        """Where only one model is ever named, the requests that name none were for that one."""
        if UNNAMED not in self.models or len(self.models) != 2:
            return
        unnamed_prompts = self.models.pop(UNNAMED)
        ((model, prompts),) = self.models.items()
        for fingerprint, prompt in unnamed_prompts.items():
            prompts.setdefault(fingerprint, Prompt()).absorb(prompt)
        self.refusals = {(model, key): refused for (_, key), refused in self.refusals.items()}

    def has_prompt(self, fingerprint: str) -> bool:
        """Whether any model was sent a prompt."""
        return any(fingerprint in prompts for prompts in self.models.values())

    def has_token_ids(self) -> bool:
        return any(key.startswith(IDS) for prompts in self.models.values() for key in prompts)

    def _add_run(self, line: RunLine, run: Run) -> None:
        run.has_first_line |= line.get("first", line["version"] == 1)
        run.has_a_command |= "command" in line.get("due", ())
        run.started = min(run.started or line["time"], line["time"])
        self.proxy_versions.add(line["proxy"])
        self.client_caps |= line.get("caps", {})
        settings = {
            "server": line["server"],
            "models": line["models"],
            "limits": line["limits"],
            "shadow": line["shadow"],
        }
        if line["server"] and settings not in self.settings:
            self.settings.append(settings)

    def _add_request(self, line: RequestLine, run: Run) -> None:
        self.requests += 1
        time = line["time"]
        if time > self.last_time:
            self.last_time = time
        if time < self.first_time or not self.first_time:
            self.first_time = time

        prompts = self._add_prompts(line)
        run.prompts += len(prompts)
        if "records" in line:
            self._add_sightings(line)
        if line["verdict"] == "refused":
            self._add_refusal(line)
        if line["verdict"] not in _FORWARDED:
            return

        if line["exact"] is False:
            self.inexact_requests += 1
        for place in line.get("unread", ()):
            self.unread[place].update(line["prompts"])
        number = run.name, line["n"]
        self._awaiting[number] = _Sent(line, prompts)
        if number in self._early_results:
            run.orphans.discard(line["n"])
            self._add_result(self._early_results.pop(number), run)

    def _add_prompts(self, line: RequestLine) -> list[Prompt]:
        """Note that each prompt of a request was sent, and give their tallies."""
        known_prompts = self.models[line.get("model") or UNNAMED]
        fingerprints = _fingerprints_of(line)
        sizes = line["tokens"]
        if len(sizes) != len(fingerprints):
            sizes = [max(sizes, default=0)] * len(fingerprints)
        outcome = _OUTCOME_OF_VERDICT.get(line["verdict"])
        prompts = []
        for fingerprint, size in zip(fingerprints, sizes, strict=True):
            prompt = known_prompts.get(fingerprint)
            if prompt is None:
                prompt = known_prompts[fingerprint] = Prompt()
            if size > prompt.tokens:
                if line["client"] and not prompt.tokens:
                    self.client_sizes[line["client"]][size] += 1
                prompt.tokens = size
            if outcome:
                prompt.outcome = min(prompt.outcome, outcome)
            prompt.times_sent += 1
            prompts.append(prompt)
        return prompts

    def _add_sightings(self, line: RequestLine) -> None:
        self.was_searched = True
        for fingerprint, match in zip(line["prompts"], line["records"], strict=False):
            if match:
                self.sightings[fingerprint] = Sighting(*match)
                if "embed" in line["route"]:
                    self.embedded.add(fingerprint)

    def _add_refusal(self, line: RequestLine) -> None:
        model = line.get("model") or UNNAMED
        if line.get("status") == 404:
            self.not_found.add(model)
        if len(self.refusals) >= _MOST_REFUSALS_KEPT:
            return
        fingerprints = _fingerprints_of(line)
        longest = max(line["tokens"], default=None)
        index = 0
        if longest is not None and len(line["tokens"]) == len(fingerprints):
            index = line["tokens"].index(longest)
        self.refusals[model, fingerprints[index]] = RefusedRequest(
            line["id"], line.get("code"), longest or None, line.get("limit"), line.get("over")
        )

    def _add_result(self, line: ResultLine, run: Run) -> None:
        number = run.name, line["n"]
        sent = self._awaiting.pop(number, None)
        if sent is None:
            if line["n"] not in run.requests:
                self._early_results[number] = line
                run.orphans.add(line["n"])
            return
        run.results += 1
        if line["status"] == 404:
            self.not_found.add(sent.line.get("model") or UNNAMED)

        is_confirmed = _is_confirmed(line, sent)
        outcome = _outcome_of(line, is_sure=is_confirmed or bool(sent.line["exact"]))
        for prompt in sent.prompts:
            if outcome < prompt.outcome:
                prompt.outcome = outcome
            if outcome is Outcome.WHOLE:
                prompt.times_whole += 1
                prompt.is_confirmed |= is_confirmed
                run.whole += 1
        if line["answered"]:
            _add_answers(line, sent.prompts)


def _fingerprints_of(line: RequestLine) -> list[str]:
    """A body that was never read stands as a prompt that nothing can show to have come again."""
    return line["prompts"] or [f"{UNREAD_BODY} {line['run']} {line['n']}"]


def _is_confirmed(result: ResultLine, sent: _Sent) -> bool:
    if "confirmed" in result:
        return result["confirmed"]
    # Version 1 does not say. There, usage confirms a count that it is not far below.
    least = sent.line["total"] or 0
    if not sent.line["exact"]:
        least -= LOOSE.below * len(sent.prompts)
    return (result["billed"] or 0) >= max(least, 1)


def _outcome_of(result: ResultLine, *, is_sure: bool) -> Outcome:
    """`is_sure` says that the count was exact, or that the usage has confirmed it."""
    if result["mismatch"]:
        return Outcome.MISMATCHED
    if result["verdict"] == "admitted" and result["answered"]:
        return Outcome.WHOLE if is_sure else Outcome.UNCHECKED
    return _OUTCOME_OF_VERDICT.get(result["verdict"], Outcome.UNANSWERED)


def _add_answers(result: ResultLine, prompts: list[Prompt]) -> None:
    """Share a reply's answers out. Each prompt has as many, and they come in the prompts' order."""
    answers_each = result.get("answers", len(prompts)) // len(prompts)
    for prompt in prompts:
        prompt.answers += answers_each

    stopped = result.get("stopped", ())
    owner = result.get("stopped_by")
    if result.get("hit_output_limit"):
        # Versions 1 and 2 say only that some answer stopped, and whether at the proxy's limit.
        stopped = [0]
        owner = "proxy" if result.get("hit_written_limit") else "client"
    for position in stopped:
        prompt = prompts[position // max(answers_each, 1) % len(prompts)]
        if owner == "client":
            prompt.stopped_by_client += 1
        elif owner == "proxy":
            prompt.stopped_by_proxy += 1
        else:
            prompt.stopped_by_server += 1


def model_name(name: str) -> str:
    """Give a model's name as a ledger has it. Ollama takes a name with no tag for the latest."""
    return name[:200].removesuffix(":latest").encode(errors="replace").decode()
