"""Enter each request that may run a prompt in the ledger, before it is forwarded and after."""

import secrets
from pathlib import Path

from admission.core.audit import Confirmed, Over, Short
from admission.core.errors import not_ready
from admission.gate.gate import Gate
from admission.proof.ledger.format import VERSION, Line, RequestLine, ResultLine, RunLine
from admission.proof.ledger.ledger import model_name
from admission.proof.ledger.scribe import Scribe
from admission.runtime.logs import timestamp
from admission.server.exchange import Exchange
from admission.server.status import describe


class Bookkeeper:
    """Turns exchanges into the lines of one process's run."""

    def __init__(self, gate: Gate, path: Path, due: list[str]) -> None:
        """`due` names the lines without which the run is not finished."""
        self._gate = gate
        self._due = due
        # Tells this process's requests from those of any other in the same file.
        self._run = secrets.token_hex(6)
        self._requests = 0
        self._results = 0
        # The line that was last made of the server and the settings, and those two.
        self._head: RunLine | None = None
        self._head_is_of: tuple[object, object] | None = None
        self.scribe = Scribe(path)
        self.scribe.write(self.head())

    def reopen(self, path: Path | None = None) -> None:
        self.scribe.reopen(path)
        self.scribe.write(self.head())

    def problem(self) -> str:
        """Why the ledger cannot be written, if it still cannot."""
        if fault := self.scribe.fault:
            self.scribe.write(self.head())
        return fault

    async def before_forwarding(self, exchange: Exchange) -> None:
        """Enter a request, and wait until that is written. It raises if it cannot be."""
        line = self._request_line(exchange, exchange.passage)
        exchange.ledger_number = line["n"]
        if fault := await self.scribe.written(self.head(), line):
            raise not_ready(fault)

    def at_the_end(self, exchange: Exchange) -> None:
        """Enter how a forwarded request ended, or the whole of one that was never forwarded."""
        line: Line
        if exchange.ledger_number:
            line = self._result_line(exchange, exchange.ledger_number)
        else:
            verdict, _ = exchange.outcome()
            line = self._request_line(exchange, verdict)
        self.scribe.write(self.head(), line)

    async def close(self) -> None:
        """The last line says how many there should be, so that a loss shows."""
        end: Line = {
            "version": VERSION,
            "type": "end",
            "run": self._run,
            "time": timestamp(),
            "requests": self._requests,
            "results": self._results,
        }
        await self.scribe.written(self.head(), end)
        self.scribe.close()

    def _result_line(self, exchange: Exchange, number: int) -> ResultLine:
        verdict, refusal = exchange.outcome()
        self._results += 1
        line: ResultLine = {
            "version": VERSION,
            "type": "result",
            "run": self._run,
            "n": number,
            "verdict": verdict,
            "status": exchange.status,
            "answered": exchange.answer is not None and not exchange.refusal,
            "billed": exchange.usage,
            "mismatch": isinstance(exchange.audit, Short | Over),
            "confirmed": isinstance(exchange.audit, Confirmed),
            "answers": exchange.answer_count,
        }
        if stopped := exchange.stopped_answers:
            line |= {"stopped": stopped, "stopped_by": exchange.limit_owner}
        if refusal:
            line["code"] = refusal.code.value
        return line

    def _request_line(self, exchange: Exchange, verdict: str) -> RequestLine:
        count = exchange.count
        self._requests += 1
        line: RequestLine = {
            "version": VERSION,
            "type": "request",
            "run": self._run,
            "n": self._requests,
            "time": timestamp(),
            "id": exchange.id,
            "client": exchange.sender.name,
            "route": exchange.api.name,
            "model": model_name(exchange.model) if exchange.model else None,
            "verdict": verdict,
            "prompts": list(exchange.fingerprints),
            "tokens": list(count.prompts),
            "total": count.total if count else None,
            "exact": count.exact if count else None,
        }
        if exchange.unread:
            line["unread"] = list(exchange.unread)
        if exchange.records is not None:
            line["records"] = exchange.records
        if refusal := exchange.refusal or exchange.objection:
            line |= {"code": refusal.code.value, "limit": refusal.limit, "over": refusal.over}
        if exchange.status:
            line["status"] = exchange.status
        return line

    def head(self) -> RunLine:
        """Give the line that describes the server and the settings in force."""
        in_force = self._gate.watch.state.server, self._gate.policy
        if self._head is None or self._head_is_of != in_force:
            self._head = self._run_line()
            self._head_is_of = in_force
        return self._head

    def _run_line(self) -> RunLine:
        status = describe(self._gate)
        clients = self._gate.policy.settings.clients
        return {
            "version": VERSION,
            "type": "run",
            "run": self._run,
            "time": timestamp(),
            "proxy": status["version"],
            "server": status["server"],
            "models": status["models"],
            "limits": {name: limit["value"] for name, limit in status["limits"].items()},
            "caps": {name: client.cap for name, client in clients.items() if client.cap},
            "shadow": status["shadow"],
            "due": self._due,
        }
