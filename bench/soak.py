"""`make soak`: mixed requests to every kind's stand-in, which keeps coming back with other limits.

The ledger is rotated and its disk fills, and then the report must give the same numbers.
Exits 1 if a promise was broken, and writes its figures into docs/guarantees.md.
"""

import asyncio
import collections
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from bench.pages import machine, publish, table
from bench.processes import Server, proxy
from tests.contract.requests import generates, request_for, runs_a_prompt
from tests.standins import STAND_INS

_ROUNDS, _PER_ROUND, _CLIENTS = 6, 500, 8
_LIMITS = (400, 200)
# A prompt this far below the lower limit always fits, with its template.
_OVERHEAD = 70
_ON_A_FULL_DISK = 20
_BILL = re.compile(r'"(?:prompt_tokens|input_tokens|prompt_eval_count|tokens_evaluated)": ?(\d+)')
_HEADING = ["Stand-in", "Whole", "Refused", "5xx or broken off", "Cut"]
_HEADING += ["False refusals", "Report agrees", "Memory, MB"]


class Soak:
    def __init__(self, behind: Any, front: Server, ledger: Path) -> None:
        self._behind, self._front, self._ledger = behind, front, ledger
        self._paths = list(filter(runs_a_prompt, behind.posts()))
        self._random = random.Random(0)
        self._sent = 0
        self.outcomes = collections.Counter[str]()

    async def run(self) -> tuple[float, float]:
        """The proxy's memory after the first round, and at the end."""
        memory = []
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30)) as self._session:
            for number in range(_ROUNDS):
                self._goal = self._sent + _PER_ROUND
                await asyncio.gather(
                    self._disturb(number), *(self._client() for _ in range(_CLIENTS))
                )
                memory.append(self._front.megabytes())
            await self._fill_the_disk()
        return memory[0], memory[-1]

    async def _disturb(self, number: int) -> None:
        while self._sent < self._goal - _PER_ROUND // 2:
            await asyncio.sleep(0.01)
        self._rotate(number)
        await asyncio.to_thread(self._behind.stop)
        # The proxy cannot ask such a server for its length, so that stays as it was given.
        if "--max-model-len" not in self._behind.needs:
            self._behind.restart(_LIMITS[(number + 1) % 2])
        await asyncio.to_thread(self._behind.start)

    def _rotate(self, number: int, onto: str | None = None) -> None:
        self._ledger.rename(self._ledger.with_suffix(f".{number}"))
        if onto:
            self._ledger.symlink_to(onto)
        self._front.process.send_signal(signal.SIGHUP)

    async def _fill_the_disk(self) -> None:
        await asyncio.sleep(0.5)
        self._rotate(_ROUNDS, "/dev/full")
        await asyncio.sleep(0.5)
        for _ in range(_ON_A_FULL_DISK):
            self.outcomes[
                "lost" if await self._one() in ("failed", "refused") else "unrecorded"
            ] += 1
        await asyncio.sleep(0.5)
        self._ledger.unlink()

    async def _client(self) -> None:
        while self._sent < self._goal:
            self.outcomes[outcome := await self._one()] += 1
            await asyncio.sleep(0.2 if outcome == "failed" else 0)  # or outages would use it all up

    async def _one(self) -> str:
        """Each word is one token, and the first twelve make the prompt a new one."""
        self._sent += 1
        path, size = self._random.choice(self._paths), self._random.randint(12, 500)
        text = " ".join("ab"[self._sent >> at & 1] for at in range(size))
        stream = generates(path) and self._random.random() < 0.4
        body = request_for(path, text, stream=stream, switches=self._behind.switches)
        try:
            async with self._session.post(self._front.url + path, json=body) as reply:
                bills = _BILL.findall((await reply.read()).decode())
        except aiohttp.ClientPayloadError:
            return "failed"
        if reply.status == 200:
            return "cut" if bills and int(bills[-1]) < size else "whole"
        if reply.status == 422:
            return "refused" if size + _OVERHEAD > min(_LIMITS) else "false refusal"
        return "failed" if reply.status in (502, 503) else "unexpected"


def soak(name: str, behind: Any, folder: Path) -> tuple[list[str], bool]:
    behind.remembers = False
    with proxy(behind.start().url, *behind.needs, "--ledger", folder / "ledger") as front:
        load = Soak(behind, front, folder / "ledger")
        before, after = uvloop.run(load.run())
    behind.close()
    command = [sys.executable, "-m", "admission", "report", "--json", *map(str, folder.iterdir())]
    found, ours = json.loads(subprocess.run(command, capture_output=True).stdout), load.outcomes
    theirs = found["whole"], found["refused"], found["unanswered"] + found["mismatched"]
    agrees = theirs == (ours["whole"], ours["refused"], ours["failed"])
    agrees &= (
        f"lacks {_ON_A_FULL_DISK} of" in str(found["gaps"]) and ours["lost"] == _ON_A_FULL_DISK
    )
    if not agrees:
        print(name, ours, theirs, found["gaps"])
    shown = [f"{ours[key]:,}" for key in ("whole", "refused", "failed", "cut", "false refusal")]
    kept = agrees and not (ours["cut"] or ours["false refusal"] or ours["unexpected"])
    return [name, *shown, "yes" if agrees else "**no**", f"{before:.0f}, {after:.0f}"], kept


def main() -> int:
    results = []
    for name, cases in STAND_INS.items():
        with tempfile.TemporaryDirectory() as folder:
            results.append(soak(name, next(iter(cases.values()))(_LIMITS[0]), Path(folder)))
    said = f"Each got {_ROUNDS * _PER_ROUND:,} requests and {_ROUNDS} restarts, on {machine()}.\n\n"
    publish("guarantees.md", said + table(_HEADING, [row for row, _ in results]))
    return 0 if all(kept for _, kept in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
