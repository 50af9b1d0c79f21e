"""Ledgers made with no server: the real fingerprints, search and reading, around chosen results."""

import asyncio
import itertools
import json
from types import SimpleNamespace

from admission.apis.fingerprint import fingerprints
from admission.commands.against import DataReader, record_search_for
from admission.config.sources import load_settings
from admission.proof.datasets.records import Reading
from admission.proof.datasets.recordtexts import texts_of
from admission.proof.ledger.ledger import Ledger
from admission.proof.verdict import expected
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.report import Report

_SITE = SimpleNamespace(settings=load_settings({}), tokenizer=None, may_run=False)
_LIMIT = _SITE.settings.max_body_bytes
_RESULTS = {
    "answered": {},
    "timed out": {"verdict": "failed", "status": 504, "answered": False},
    "not found": {"status": 404, "answered": False},
    "mismatched": {"mismatch": True},
    "unconfirmed": {"confirmed": False},
}
_names = itertools.count()


class Data:
    """A file of rows, with the flags that say how it is read."""

    def __init__(self, path, rows, **flags):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.name = str(path)
        self.reading = Reading(**flags)
        self.search = record_search_for([self.name], self.reading, _LIMIT)

    def read_for(self, ledger):
        return asyncio.run(DataReader(_SITE, self.reading, ledger).read([self.name]))


class Leg:
    """The lines of one process: a `run`, or with `serving` a proxy that only keeps a ledger."""

    def __init__(self, data=None, *, serving=False):
        self.data = data
        self.name = f"leg{next(_names)}"
        self.lines = []
        self._requests = self._results = 0
        limits = {"cap": "auto", "max_model_len": 4096}
        server = {"proxy": "0.3.0", "server": "vllm", "models": {"m": 4096}, "limits": limits}
        due = [] if serving else ["end", "command"]
        self._add("run", time="2026-01-01", shadow=False, first=True, due=due, **server)

    def _add(self, kind, **keys):
        self.lines.append({"version": 3, "type": kind, "run": self.name, **keys})

    def send(self, *texts, model="m", how="answered", route="/v1/chat/completions", **result):
        """Send one chat. `how` is a key of _RESULTS, "in flight", "refused" or "unread"."""
        body = {"messages": [{"role": "user", "content": text} for text in texts]}
        self._requests += 1
        request = {
            "n": self._requests,
            "time": "2026-01-01",
            "id": f"r{self._requests}",
            "client": None,
            "route": route,
            "model": model,
            "verdict": {"refused": "refused", "unread": "failed"}.get(how, "admitted"),
            "prompts": [] if how == "unread" else fingerprints(body, ["messages"]),
            "tokens": [len(" ".join(texts).split())],
            "total": 1,
            "exact": how != "unconfirmed",
        }
        if self.data and self.data.search:
            request["records"] = [self.data.search.sighting(texts_of(list(texts)))]
        self._add("request", **request)
        if how in _RESULTS:
            self._results += 1
            good = {"verdict": "admitted", "status": 200, "answered": True, "billed": 1}
            good |= {"mismatch": False, "confirmed": True, "answers": 1}
            self._add("result", n=self._requests, **good | _RESULTS[how] | result)
        return self

    def close(self):
        self._add("end", time="2026-01-01", requests=self._requests, results=self._results)
        return self

    def finish(self, status=0, **keys):
        """End as `run` does, which stores the records with the ledger."""
        self.close()
        data = expected.stored(self.data.read_for(ledger_of(self))) if self.data else None
        self._add("command", program="eval", status=status, data=data, **keys)
        return self


def ledger_of(*legs):
    ledger = Ledger()
    for leg in legs:
        for line in leg.lines:
            ledger.add(line)
    ledger.settle_unnamed_model()
    return ledger


def report_on(*legs, against=None, models=()):
    ledger = ledger_of(*legs)
    return Report(Evidence.of(ledger, against.read_for(ledger) if against else None, models))
