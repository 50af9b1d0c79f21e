"""Work off the event loop, and the memory that waiting requests hold."""

import asyncio
import gc
import json
import threading
import tracemalloc
import weakref

import pytest

from admission.core import jsonbody
from admission.runtime import workers
from tests.support.inprocess import soon
from tests.support.proxy import PATIENCE
from tests.support.requests import CHAT, COMPLETIONS, chat
from tests.support.wire import IDS, Generation, answer_raw

LARGE, MEDIUM, SMALL = 2_000_000, 200_000, 20_000


class Work:
    """Goes on in steps until it is told to stop, or is given up."""

    def __init__(self):
        self.started, self.stop, self.ended = (threading.Event() for _ in range(3))

    def __call__(self):
        self.started.set()
        try:
            while not self.stop.wait(0.005):
                workers.checkpoint()
        finally:
            self.ended.set()


async def test_small_work_does_not_wait_behind_large():
    large = [Work() for _ in range(40)]
    running = asyncio.gather(*(workers.run(LARGE, one) for one in large))
    await soon(large[0].started.is_set)
    assert await workers.run(SMALL, lambda: "done") == "done"
    assert sum(one.started.is_set() for one in large) == 1
    for one in large:
        one.stop.set()
    await running


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
async def test_no_more_work_is_started_while_the_loop_is_behind(size):
    started, third = [], threading.Event()

    def work():
        started.append(True)
        if len(started) > 2:
            third.set()

    running = asyncio.gather(*(workers.run(size, work) for _ in range(10)))
    await asyncio.sleep(0)
    assert not third.wait(0.1)  # which holds the loop up
    await running
    assert len(started) == 10


async def test_work_that_was_given_up_keeps_its_thread_until_it_has_ended():
    running, first, second = threading.Event(), threading.Event(), Work()
    given_up = asyncio.create_task(workers.run(LARGE, lambda: (running.set(), first.wait())))
    await soon(running.is_set)
    given_up.cancel()
    waiting = asyncio.create_task(workers.run(LARGE, second))
    await asyncio.sleep(0.1)
    first.set()
    started_while_the_loop_was_held = second.started.wait(0.1)
    second.stop.set()
    await waiting
    assert not started_while_the_loop_was_held


class Panic(BaseException):
    """As a library that is written in Rust raises."""


@pytest.mark.parametrize("size", [0, SMALL])
@pytest.mark.parametrize(("error", "seen"), [(StopIteration, RuntimeError), (Panic, Panic)])
async def test_no_exception_leaves_other_work_waiting(size, error, seen):
    def fail():
        raise error

    async with asyncio.timeout(PATIENCE):
        works = (workers.run(size, work) for work in (fail, lambda: 1))
        failed, beside = await asyncio.gather(*works, return_exceptions=True)
        assert (type(failed), beside, await workers.run(size, lambda: 2)) == (seen, 1, 2)


async def test_work_that_is_given_up_stops_and_what_waited_is_let_go_of():
    first, second = Work(), Work()
    tasks = [asyncio.create_task(workers.run(LARGE, one)) for one in (first, second)]
    await soon(first.started.is_set)
    waiting, started = weakref.ref(second), second.started
    del second
    tasks.pop().cancel()
    await soon(lambda: waiting() is None)
    tasks.pop().cancel()
    await soon(first.ended.is_set)
    assert not started.is_set()


async def test_a_waiting_request_is_charged_what_it_holds_and_holds_no_parsed_form(serve, vllm):
    proxy, body = await serve(vllm), json.dumps(chat("🙂" + " word" * 180_000)).encode()
    proceed, tokenize = threading.Event(), vllm.json_route(vllm.tokenize)

    async def slowly(request):
        await soon(proceed.is_set)
        return await tokenize(request)

    vllm.seen.clear()
    vllm.instead["/tokenize"] = slowly
    tracemalloc.start()
    try:
        sending = asyncio.create_task(proxy.post(CHAT, body))
        await soon(lambda: vllm.received("/tokenize"))
        held, charged = tracemalloc.get_traced_memory()[0], proxy.app.capacity.bytes
    finally:
        tracemalloc.stop()
        proceed.set()
    assert (await sending).status == 422
    # As a str, the text alone would take four times the body.
    assert 2 * len(body) < charged < held < 4 * len(body)
    assert proxy.app.capacity.bytes == 0


async def test_a_body_is_not_parsed_without_room_for_that_unless_it_is_alone(
    serve, vllm, monkeypatch
):
    monkeypatch.setattr(jsonbody, "_FREE_PARSING_BYTES", 10 * SMALL, raising=False)
    proxy = await serve(vllm, "--max-buffered-bytes", 10 * SMALL)
    generation = Generation(vllm)
    other = asyncio.create_task(proxy.post(COMPLETIONS, IDS))
    await soon(generation.started.is_set)
    modest, large = (chat(user="u" * size) for size in (SMALL, 2 * SMALL))
    beside = [(await proxy.post(CHAT, body)).outcome for body in (modest, large)]
    generation.proceed.set()
    await other
    assert beside == [(200, None), (503, "overloaded")]
    assert (await proxy.post(CHAT, large)).status == 200
    assert proxy.app.capacity.bytes == 0


@pytest.mark.parametrize("letter", "\x7fж東🙂", ids=ascii)
async def test_a_text_is_no_longer_in_the_call_that_counts_it_than_it_came(proxy, vllm, letter):
    body = json.dumps(chat(letter * 100), ensure_ascii=False).encode()
    await proxy.verdict(CHAT, body)
    assert len(vllm.received("/tokenize")[-1].body) <= len(body)


@pytest.mark.parametrize(
    ("fields", "failing", "status"),
    [
        ({}, None, 200),
        ({"stream": True}, None, 200),
        ({"truncate_prompt_tokens": 9000}, None, 200),
        ({"min_tokens": "x"}, None, 400),
        ({"model": "absent"}, None, 404),
        ({"truncate_prompt_tokens": 1}, None, 422),
        ({}, "/tokenize", 502),
        ({}, CHAT, 502),
    ],
    ids=range(8),
)
async def test_a_body_is_freed_without_waiting_for_the_garbage_collector(
    serve, vllm, fields, failing, status
):
    """The proxy collects seldom, so a body that was left in a cycle would stay for long."""
    proxy, body = await serve(vllm), json.dumps(chat(user="u" * LARGE, **fields)).encode()
    if failing:
        answer_raw(vllm, b"", failing)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        assert (await proxy.post(CHAT, body)).status == status
        await soon(lambda: proxy.events("request"))
        ours = [
            tracemalloc.Filter(True, f"*/admission/{name}.py")
            for name in ("server/body", "core/jsonbody")
        ]
        await soon(lambda: _bytes_held(ours) < SMALL * 5, patience=2)
    finally:
        tracemalloc.stop()
        gc.enable()


def _bytes_held(filters):
    return sum(one.size for one in tracemalloc.take_snapshot().filter_traces(filters).traces)
