"""Enter each request that may run a prompt in the ledger, before it is forwarded and after."""

import itertools
import secrets
from pathlib import Path

from admission.core.audit import Confirmed, Over, Short
from admission.core.errors import BadSetting, not_ready
from admission.gate import Gate
from admission.ledger.format import VERSION, Line, RequestLine, ResultLine
from admission.ledger.writer import Writer
from admission.logs import log, timestamp
from admission.server.exchange import Exchange
from admission.status import describe


def open_ledger(path: Path) -> Writer:
    try:
        return Writer(path)
    except OSError as error:
        raise BadSetting(f"--ledger: cannot open {path}: {error.strerror}") from None


class Bookkeeper:
    def __init__(self, gate: Gate, writer: Writer) -> None:
        self._gate = gate
        # Tells this process's requests from those of any other in the same file.
        self._run = secrets.token_hex(6)
        self._numbers = itertools.count(1)
        self._fault, self._writer = "", writer
        self._described: tuple[object, object] | None = None
        self._append()

    def reopen(self, writer: Writer | None = None) -> None:
        self._writer.close()
        self._writer, self._described = writer or self._writer, None
        self._append()

    def problem(self) -> str:
        """Why the ledger cannot be written, if it still cannot."""
        if self._fault:
            self._append()
        return self._fault

    def before_forwarding(self, exchange: Exchange) -> None:
        self._append(line := self._request_line(exchange, exchange.passage))
        if self._fault:
            raise not_ready(self._fault)
        exchange.entry = line["n"]

    def at_the_end(self, exchange: Exchange) -> None:
        if exchange.entry:
            self._append(self._result_line(exchange, exchange.entry))
        else:
            self._append(self._request_line(exchange, exchange.outcome()[0]))

    def _result_line(self, exchange: Exchange, number: int) -> Line:
        verdict, refusal = exchange.outcome()
        line: ResultLine = {
            "version": VERSION,
            "type": "result",
            "run": self._run,
            "n": number,
            "verdict": verdict,
            "status": exchange.status,
            "answered": exchange.answer is not None and not exchange.refusal,
            "billed": exchange.billed,
            "mismatch": isinstance(exchange.audit, Short | Over),
            "confirmed": isinstance(exchange.audit, Confirmed),
            "hit_output_limit": bool(exchange.answer and exchange.answer.hit_output_limit),
        }
        if refusal:
            line["code"] = refusal.code.value
        return line

    def _request_line(self, exchange: Exchange, verdict: str) -> RequestLine:
        count, number = exchange.count, next(self._numbers)
        line: RequestLine = {
            "version": VERSION,
            "type": "request",
            "run": self._run,
            "n": number,
            "time": timestamp(),
            "id": exchange.id,
            "client": exchange.sender.name,
            "route": exchange.api.name,
            "verdict": verdict,
            "prompts": exchange.fingerprints,
            "tokens": count.prompts,
            "total": count.total if count else None,
            "exact": count.exact if count else None,
        }
        if exchange.unread:
            line["unread"] = exchange.unread
        if refusal := exchange.refusal or exchange.objection:
            line |= {"code": refusal.code.value, "limit": refusal.limit, "over": refusal.over}
        return line

    def _append(self, line: Line | None = None) -> None:
        in_force = self._gate.watch.state.server, self._gate.rules
        try:
            if in_force != self._described:
                self._writer.append(self._run_line())
                self._described = in_force
            if line:
                self._writer.append(line)
            self._fault = ""
        except OSError as error:
            fault = f"the ledger cannot be written: {error.strerror} (--ledger)"
            if fault != self._fault:
                log("error", "ledger_failed", reason=fault)
            # What follows a torn line must open a run.
            self._described, self._fault = None, fault

    def _run_line(self) -> Line:
        status = describe(self._gate)
        return {
            "version": VERSION,
            "type": "run",
            "run": self._run,
            "time": timestamp(),
            "proxy": status["version"],
            "server": status["server"],
            "models": status["models"],
            "limits": {name: limit["value"] for name, limit in status["limits"].items()},
            "shadow": status["shadow"],
        }
