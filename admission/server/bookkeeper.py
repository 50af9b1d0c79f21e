"""Enter each request that may run a prompt in the ledger, before it is forwarded and after."""

import asyncio
import itertools
import secrets
from collections.abc import Sequence
from pathlib import Path

from admission.errors import BadSetting, not_ready
from admission.gate import Gate
from admission.ledger.format import VERSION, Line, RequestLine, ResultLine
from admission.ledger.writer import Writer
from admission.logs import log, timestamp
from admission.server.exchange import Exchange
from admission.status import describe

# Stands for the server and the rules that the file's latest `run` line describes, when it has none.
_NOTHING = None, None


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
        self._ready: list[tuple[Exchange, str, asyncio.Future[None]]] = []
        self._fault = ""
        self._writer = writer
        self._described: tuple[object, object] = _NOTHING
        self._append()

    def reopen(self, writer: Writer | None = None) -> None:
        self._writer.close()
        self._writer, self._described = writer or self._writer, _NOTHING
        self._append()

    def problem(self) -> str:
        """Why the ledger cannot be written, if it still cannot."""
        if self._fault:
            self._append()
        return self._fault

    async def before_forwarding(self, exchange: Exchange) -> None:
        """The requests that are ready in one turn of the event loop share one write."""
        verdict = (
            "shadowed" if exchange.objection else "admitted" if exchange.count else "forwarded"
        )
        loop = asyncio.get_running_loop()
        if not self._ready:
            loop.call_soon(self._enter_ready)
        self._ready.append((exchange, verdict, entered := loop.create_future()))
        await entered
        if exchange.entry is None:
            raise not_ready(self._fault or "the ledger could not be written (--ledger)")

    def _enter_ready(self) -> None:
        ready, self._ready = [one for one in self._ready if not one[2].cancelled()], []
        lines = [self._request_line(exchange, verdict) for exchange, verdict, _ in ready]
        try:
            self._append(*lines)
            for (exchange, _, _), line in zip(ready, lines, strict=True):
                exchange.entry = None if self._fault else line["n"]
        finally:
            for _, _, entered in ready:
                entered.set_result(None)

    def turned_away(self, exchange: Exchange) -> None:
        self._append(self._request_line(exchange, exchange.outcome()[0]))

    def add_results(self, exchanges: Sequence[Exchange]) -> None:
        if exchanges:
            self._append(*map(self._result_line, exchanges))

    def _result_line(self, exchange: Exchange) -> Line:
        assert exchange.entry
        verdict, refusal = exchange.outcome()
        billed = exchange.billed
        line: ResultLine = {
            "version": VERSION,
            "type": "result",
            "run": self._run,
            "n": exchange.entry,
            "verdict": verdict,
            "status": exchange.status,
            "answered": exchange.answered and not exchange.refusal,
            "billed": billed,
            "mismatch": billed is not None and not exchange.count.agrees_with(billed),
            "hit_output_limit": exchange.hit_output_limit,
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
        if refusal := exchange.refusal or exchange.objection:
            line |= {"code": refusal.code.value, "limit": refusal.limit, "over": refusal.over}
        return line

    def _append(self, *lines: Line) -> None:
        in_force = self._gate.watch.state.backend, self._gate.rules
        try:
            if in_force != self._described:
                self._writer.append([self._run_line()])
                self._described = in_force
            if lines:
                self._writer.append(lines)
            self._fault = ""
        except OSError as error:
            fault = f"the ledger cannot be written: {error.strerror} (--ledger)"
            if fault != self._fault:
                log("error", "ledger_failed", reason=fault)
            # What follows a torn line must open a run.
            self._described, self._fault = _NOTHING, fault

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
