"""The promises, on every kind of server. A new kind needs only a stand-in to be run here."""

import asyncio
import gzip
import json
from functools import partial
from itertools import product

import pytest
from hypothesis import given, settings

from admission.apis.replies import STREAM_END
from admission.backends.kinds import COUNTED_APIS, KINDS
from admission.core import facts
from admission.proof.ledger.ledger import Ledger
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.report import Report
from tests.contract.requests import generates, request_for, runs_a_prompt
from tests.standins import STAND_INS
from tests.standins.base import EVENTS
from tests.support.arbitrary import damaged
from tests.support.inprocess import soon
from tests.support.servers import words

LENGTH, FITS, LOWER = 256, 150, 64
CASES = {
    name: (kind.name, make)
    for kind in KINDS
    if kind.apis
    for name, make in STAND_INS[kind.name].items()
}
OLLAMAS_OWN = ("/api/chat", "/api/generate", "/api/embed", "/api/embeddings")
GZIP, SHORT = {"Accept-Encoding": "gzip"}, {"X-Bill": "20"}


def _forbidding_cuts(path):
    """What a request needs on a route that cuts unless it is told not to."""
    if path == "/v2/embed":
        return {"truncate": "NONE"}
    return {"truncate": False} if path in OLLAMAS_OWN else {}


class Chain:
    """A stand-in, and the proxy in front of it."""

    def __init__(self, kind, server, proxy, ledger):
        self.kind, self.server, self.proxy, self._ledger = kind, server, proxy, ledger
        self.paths = list(filter(runs_a_prompt, server.posts()))
        self._sent = 0

    def text(self, size=FITS):
        """Each is another prompt, so that the ledger tells them apart."""
        self._sent += 1
        return " ".join("ab"[at == self._sent % size] for at in range(size))

    def body(self, path, size=FITS, **how):
        return request_for(path, self.text(size), switches=self.server.switches, **how)

    def each_way(self):
        return [(path, stream) for path in self.paths for stream in {False, generates(path)}]

    async def post(self, path, headers=None, **how):
        return await self.proxy.post(path, self.body(path, **how), headers)

    async def directly(self, path, **how):
        """Whether the server alone would cut such a request."""
        before = self.server.cuts
        reply = await asyncio.to_thread(self.server.post, path, self.body(path, **how))
        cut, self.server.cuts = self.server.cuts > before, before
        return reply.status == 200 and cut

    async def paths_that_cut(self, wanted=lambda path: True):
        """The routes on which the server alone would cut. With none, the test is skipped."""
        paths = [
            path
            for path in self.paths
            if wanted(path)
            and path not in self.server.answered_by_counts
            and await self.directly(path, size=2 * LENGTH)
        ]
        if not paths:
            pytest.skip("this server cuts no prompt on such a route")
        return paths

    async def outcomes(self):
        await soon(lambda: not self.proxy.app.capacity.requests)
        await self.proxy.written()
        return outcomes_in(self._ledger)


def outcomes_in(ledger):
    report = Report(Evidence.of(Ledger.read([str(ledger)])))
    tally = {outcome.name.lower(): count for outcome, count in report.tally.items() if count}
    return tally, report.confirmed


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request, start):
    kind, make = request.param
    return kind, start.server(make(LENGTH))


@pytest.fixture
async def chain(case, serve, tmp_path):
    kind, server = case
    chain = Chain(kind, server, await serve(server, "--ledger", tmp_path / "l"), tmp_path / "l")
    chain.another_proxy = partial(serve, server)
    return chain


async def test_it_is_recognised_and_what_fits_is_answered_whole(chain):
    assert (await chain.proxy.limits())["server"] == chain.kind
    for path, stream in chain.each_way():
        body = request_for(path, chain.text(), stream=stream) | _forbidding_cuts(path)
        sent = json.dumps(body, indent=1).encode()
        reply = await chain.proxy.post(path, sent)
        assert (reply.status, reply.headers["X-Admission-Rewrote"]) == (200, None), path
        assert (
            path in chain.server.answered_by_counts or chain.server.received(path)[-1].body == sent
        )
    ways = len(chain.each_way())
    assert await chain.outcomes() == ({"whole": ways}, ways - ("/api/embeddings" in chain.paths))


async def test_a_prompt_that_would_be_cut_is_refused(chain):
    for path, stream in chain.each_way():
        for size in LENGTH + 1, 3 * LENGTH:
            reply = await chain.post(path, size=size, stream=stream)
            assert reply.outcome == (422, "context_length_exceeded"), path
    assert chain.server.cuts == 0


async def test_the_longest_prompt_that_is_admitted_is_not_cut(chain):
    for path in chain.paths:
        refused = await chain.proxy.verdict(path, chain.body(path, size=LENGTH + 1))
        size = LENGTH + 1 - refused["over"]
        while (reply := await chain.post(path, size=size)).status == 422:
            size -= 1
        assert (reply.status, size > LENGTH - 50, chain.server.cuts) == (200, True, 0), path


async def test_the_output_never_pushes_the_prompt_out(chain):
    ways = product(filter(generates, chain.paths), (None, LENGTH))
    sliding = [(path, limit) for path, limit in ways if await chain.directly(path, limit=limit)]
    if not sliding:
        pytest.skip("this server's window does not slide")
    for path, limit in sliding:
        reply = await chain.post(path, limit=limit)
        written = int(reply.headers["X-Admission-Max-Tokens"])
        assert (reply.status, written) == (200, LENGTH - reply.longest), path
    assert chain.server.cuts == 0


@pytest.mark.parametrize("headers", [SHORT, SHORT | GZIP], ids=["plain", "compressed"])
async def test_where_a_cut_is_possible_an_answer_that_is_billed_short_is_withheld(chain, headers):
    for path in await chain.paths_that_cut():
        assert (await chain.post(path, headers)).outcome == (502, "count_mismatch"), path


async def test_where_the_server_cuts_unasked_usage_above_the_count_is_withheld(chain):
    if chain.server.switches:
        pytest.skip("this server cuts only when it is asked to")
    for path in await chain.paths_that_cut():
        proxy = await chain.another_proxy()  # such usage may close a proxy for good
        reply = await proxy.post(path, chain.body(path), {"X-Bill": str(LENGTH - 1)})
        assert reply.outcome == (502, "count_mismatch"), path


@pytest.mark.parametrize("headers", [SHORT, SHORT | GZIP], ids=["plain", "compressed"])
async def test_a_stream_whose_usage_shows_a_cut_ends_in_an_error(chain, headers):
    for path in await chain.paths_that_cut(generates):
        reply = await chain.post(path, headers, stream=True)
        last_event = json.loads(reply.body.strip().splitlines()[-1].removeprefix(b"data: "))
        assert "may not have read all of it" in str(last_event["error"]), path
        assert not STREAM_END.search(reply.body), path


async def test_a_short_bill_is_withheld_even_in_a_reply_that_is_not_clean_json(chain, monkeypatch):
    async def judge_and_cut(parsed):
        verdict = await judge(parsed)
        chain.server.answer(path, b'{"a":"\t","prompt_eval_count":1,"usage":{"input_tokens":1}}')
        return verdict

    paths = await chain.paths_that_cut(lambda path: path in ("/api/chat", "/v1/completions"))
    judge = chain.proxy.gate.judge
    monkeypatch.setattr(chain.proxy.gate, "judge", judge_and_cut)
    for path in paths:
        assert (await chain.post(path)).outcome == (502, "count_mismatch"), path


@pytest.mark.parametrize("headers", [SHORT, SHORT | GZIP], ids=["plain", "compressed"])
async def test_an_answer_that_is_billed_short_is_never_whole(chain, headers):
    unbilled = "/api/embeddings", *chain.server.answered_by_counts
    ways = [way for way in chain.each_way() if way[0] not in unbilled]
    for path, stream in ways:
        await chain.proxy.wait_ready()
        await chain.post(path, headers, stream=stream)
    assert await chain.outcomes() == ({"mismatched": len(ways)}, 0)


async def test_a_compressed_answer_arrives_and_is_whole(chain):
    for path, stream in chain.each_way():
        reply = await chain.post(path, GZIP, stream=stream)
        packed = reply.headers["Content-Encoding"] == "gzip"
        assert b"}" in (gzip.decompress(reply.body) if packed else reply.body)
    assert (await chain.outcomes())[0] == {"whole": len(chain.each_way())}


async def test_a_200_that_holds_no_answer_is_not_whole(chain, monkeypatch):
    async def judge_and_break(parsed):
        verdict = await judge(parsed)
        chain.server.answer(path, *broken)
        return verdict

    judge, path = chain.proxy.gate.judge, chain.paths[0]
    monkeypatch.setattr(chain.proxy.gate, "judge", judge_and_break)
    replies = [(b"<html>Sign in</html>", 200, "text/html"), ({"error": "no"},), (b"",)]
    replies += [(b'{"choices":[{"text":"a',), (b'data: {"choices":[]}\n\n', 200, EVENTS)]
    for broken in replies:  # noqa: B007
        await chain.post(path)
        chain.server.instead.clear()
        await chain.proxy.wait_ready()
    assert "whole" not in (await chain.outcomes())[0]


@pytest.mark.parametrize(("stream", "during"), list(product([False, True], repeat=2)))
async def test_a_count_does_not_outlive_a_restart_to_a_lower_limit(
    chain, monkeypatch, stream, during
):
    def restart_once_counted(seen):
        if during and words(FITS // 2).encode() in seen.body:
            chain.server.restart(LOWER)

    async def judge_and_restart(parsed):
        verdict = await judge(parsed)
        chain.server.restart(LOWER)  # where the count made no call
        return verdict

    judge, path = chain.proxy.gate.judge, chain.paths[0]
    monkeypatch.setattr(chain.proxy.gate, "judge", judge_and_restart)
    chain.server.afterwards = restart_once_counted
    reply = await chain.post(path, stream=stream)
    assert (reply.status != 200, chain.server.cuts) == (True, 0)


async def test_a_restart_to_a_higher_limit_leaves_no_false_refusal(chain):
    async def fits():
        return (await chain.post(path, size=LENGTH + 50)).status == 200

    if "--max-model-len" in chain.server.needs:
        pytest.skip("this server reports no length, so the proxy goes by its flag")
    path = chain.paths[0]
    assert not await fits()
    chain.server.restart(2 * LENGTH)
    await soon(fits, patience=10)


@pytest.mark.parametrize(("status", "times"), [(404, 1), (429, 1), (429, 2)])
async def test_a_stray_error_does_not_stick(chain, serve, monkeypatch, status, times):
    async def answers():
        return (await proxy.post(path, chain.body(path))).status == 200

    monkeypatch.setattr(facts, "NEGATIVE_SECONDS", 0.2)
    # Each path that the proxy calls, and the first request to need it.
    needed_by = dict.fromkeys((seen.path for seen in chain.server.seen), chain.paths[0])
    for path in chain.paths:
        chain.server.seen.clear()
        await chain.proxy.verdict(path, chain.body(path))
        needed_by = {seen.path: path for seen in chain.server.seen} | needed_by
    await chain.proxy.stop_watching()
    for called, path in needed_by.items():  # noqa: B007
        chain.server.answer_briefly(called, status, times)
        proxy = await serve(chain.server)
        assert (await proxy.limits())["server"] == chain.kind, called
        await soon(answers, patience=10)
        await proxy.stop_watching()


async def test_a_route_that_only_another_kind_counts_never_reaches_it(chain):
    own = chain.proxy.gate.route
    foreign = [api.name for api in COUNTED_APIS if not own("POST", api.name).endpoint]
    for path in foreign:
        reply = await chain.post(path)
        assert (reply.status in (403, 404), chain.server.received(path)) == (True, []), path
    assert foreign


@pytest.mark.parametrize("method", ["POST", "PUT"])
async def test_an_unknown_route_is_closed(chain, method):
    for path in "/unheard-of", "/api/v0/chat/completions":
        if method == "POST" and chain.proxy.gate.route(method, path).endpoint:
            continue  # llama.cpp counts /chat/completions under any prefix
        reply = await chain.proxy.send(method, path, b'{"prompt": "a"}')
        assert (reply.status in (403, 404), chain.server.received(path)) == (True, []), path


async def test_a_prompt_that_is_put_is_not_forwarded(chain):
    for path in chain.paths:
        chain.server.seen.clear()
        reply = await chain.proxy.send("PUT", path, json.dumps(chain.body(path)).encode())
        assert (reply.status in (403, 404), chain.server.received(path)) == (True, []), path


async def test_a_route_that_pass_opens_is_reported_as_uncounted(chain, serve, tmp_path):
    ledger = tmp_path / "passed"
    proxy = await serve(chain.server, "--pass", "/unheard-of", "--ledger", ledger)
    await proxy.post("/unheard-of", {"prompt": "a"})
    assert outcomes_in(ledger)[0]["uncounted"] == 1


async def test_no_body_makes_the_proxy_fail(chain):
    for path in chain.paths:
        bodies = []
        settings(max_examples=25)(given(damaged([chain.body(path, size=5)]))(_keep(bodies)))()
        for body in bodies:
            reply = await chain.proxy.post(f"/admission/check{path}", body)
            assert reply.status == 200, (path, body, reply.body)


def _keep(drawn):
    return lambda example: drawn.append(example)
