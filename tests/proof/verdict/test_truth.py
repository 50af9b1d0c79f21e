"""The verdict, held to the truth by a simulated harness that knows what it did."""

import random
import string

import pytest

from tests.support.ledgers import Data, Leg, report_on

RUNS = 2000
_VOCABULARY = ["".join(random.Random(n).choices(string.ascii_lowercase, k=5)) for n in range(400)]
_READINGS = {
    "template": {"template": "{context} | {question}"},
    "both fields": {"fields": ["context", "question"]},
    "one field": {"fields": ["question"]},
    "no flag": {},
    "turns": {"fields": ["turns"]},
}
_FAULTS = ["cut", "cut", "cut", "skip", "refused", "timed out", "mismatched", "stopped"]


class Harness:
    """One evaluation, of one or two models, over any number of processes."""

    def __init__(self, seed, path):
        self.chance = chance = random.Random(seed)
        self.way = chance.choice(list(_READINGS))
        self.rows = [self._row(number) for number in range(chance.randint(2, 6))]
        self.data = Data(path, self.rows, **_READINGS[self.way])
        self.models = ["a", "b"][: chance.choice([1, 1, 2])]
        self.has_a_judge = chance.random() < 0.3
        self.shows_examples = self.way != "template" and chance.random() < 0.5
        self.epochs = chance.choice([1, 1, 3])
        # The truth: the records that each model has lost, and whether anything else was wrong.
        self.lost = set()
        self.is_spoilt_otherwise = False
        self.legs = []

    def _text(self, least, most):
        return " ".join(self.chance.choices(_VOCABULARY, k=self.chance.randint(least, most)))

    def _row(self, number):
        if self.way == "turns":
            turns = [self._text(8, 30) for _ in range(self.chance.randint(2, 3))]
            return {"id": number, "turns": turns, "answer": self._text(1, 30)}
        texts = {"context": self._text(25, 60), "question": self._text(4, 14)}
        return {"id": number, **texts, "answer": self._text(1, 30)}

    def run(self):
        shard_count = self.chance.choice([1, 1, 2, 3])
        work = [(model, row) for model in self.models for row in self.rows]
        for shard in range(shard_count):
            self._run_shard(work[shard::shard_count], is_alone=shard_count == 1)

    def _run_shard(self, work, is_alone):
        leg = self._new_leg()
        done = self.chance.randint(0, len(work)) if self.chance.random() < 0.3 else None
        if done is not None:
            for model, row in work[:done]:
                self._evaluate(leg, model, row)
            work = work[done:]
            self._stop(leg)
            if self.chance.random() < 0.3:  # nobody resumes it
                self.lost.update((model, row["id"]) for model, row in work)
                was_killed = leg.lines[-1]["type"] != "command"
                self.is_spoilt_otherwise |= is_alone and was_killed
                return
            leg = self._new_leg()
        for model, row in work:
            self._evaluate(leg, model, row)
        leg.finish(status=self.chance.choice([0, 0, 100]))

    def _new_leg(self):
        leg = Leg(self.data)
        self.legs.append(leg)
        if self.chance.random() < 0.3:
            how = self.chance.choice(["answered", "timed out"])
            leg.send("Hello", model="a", how=how, stopped=[0], stopped_by="server")
        return leg

    def _stop(self, leg):
        """The command is interrupted, or else `run` itself is killed."""
        if self.chance.random() < 0.5:
            leg.finish(status=130)

    def _evaluate(self, leg, model, row):
        # A field that --field does not name is known to be due only once it has come whole.
        is_the_witness = row["id"] == 0 and self.way in ("one field", "no flag")
        fault = None
        if not is_the_witness and self.chance.random() < 0.12:
            fault = self.chance.choice(_FAULTS)
        if fault == "cut" and not self._has_a_witness(model):
            fault = "skip"
        if fault == "stopped":
            self.is_spoilt_otherwise = True
        elif fault:
            self.lost.add((model, row["id"]))
        if fault == "skip":
            return
        texts = self._texts_of(row)
        if fault == "cut":
            index = self.chance.randrange(len(texts))
            texts[index] = self._cut(texts[index])
        for prompt in self._prompts(texts, row, is_cut=fault == "cut") * self.epochs:
            self._send(leg, model, prompt, fault)
        if self.has_a_judge and fault in (None, "cut", "stopped"):
            leg.send("Grade this:", *self._texts_of(row), row["answer"], model="judge")

    def _has_a_witness(self, model):
        if self.way not in ("one field", "no flag"):
            return True
        requests = [line for leg in self.legs for line in leg.lines if line.get("model") == model]
        digest = self.data.reading.searchable(self.rows[0]).digests[0]
        return any(line["records"][0] and line["records"][0][0] == digest for line in requests)

    def _texts_of(self, row):
        return list(row["turns"]) if self.way == "turns" else [row["context"], row["question"]]

    def _cut(self, text):
        """Take out anything from one letter to all, at the start, the end or in between."""
        while True:
            size = self.chance.choice([1, 2, self.chance.randint(1, len(text)), len(text)])
            start = self.chance.choice(
                [0, len(text) - size, self.chance.randint(0, len(text) - size)]
            )
            if text[start : start + size].strip():
                return text[:start] + text[start + size :]

    def _prompts(self, texts, row, is_cut):
        examples = []
        # A prompt whose own record has been cut to nothing would pass for its last example's.
        if self.shows_examples and not (is_cut and self.way in ("one field", "turns")):
            other = self.chance.choice([example for example in self.rows if example is not row])
            examples = [" | ".join([*self._texts_of(other), other["answer"], ""])]
        if self.way == "turns":
            turns = [f"{text} |" for text in texts]
            return [[*examples, *turns[: index + 1]] for index in range(len(turns))]
        return [[*examples, " | ".join(texts)]]

    def _send(self, leg, model, prompt, fault):
        if self.chance.random() < 0.15:
            leg.send(*prompt, model=model, how=self.chance.choice(["timed out", "refused"]))
        if fault in ("refused", "timed out", "mismatched"):
            leg.send(*prompt, model=model, how=fault)
        elif fault == "stopped":
            leg.send(*prompt, model=model, stopped=[0], stopped_by="proxy")
        else:
            stops = {"stopped": [0], "stopped_by": "client"} if self.chance.random() < 0.2 else {}
            leg.send(*prompt, model=model, **stops)


@pytest.mark.parametrize("part", range(4))
def test_the_verdict_is_whole_exactly_when_the_run_was(tmp_path, part):
    verdicts = []
    for seed in range(part, RUNS, 4):
        harness = Harness(seed, tmp_path / "data.jsonl")
        harness.run()
        # The stored records serve in place of the data, if any leg lived to store them.
        has_stored_records = any(leg.lines[-1]["type"] == "command" for leg in harness.legs)
        against = None if has_stored_records and seed % 3 else harness.data
        report = report_on(*harness.legs, against=against, models=harness.models)

        was_whole = not harness.lost and not harness.is_spoilt_otherwise
        assert report.is_whole == was_whole, (seed, harness.way, report.checks)
        if report.ledger.requests:
            named = {(row.model, row.id) for row in report.comparison.failures}
            assert named == harness.lost, (seed, harness.way)
        verdicts.append(was_whole)
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.7
