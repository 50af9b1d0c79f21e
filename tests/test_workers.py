"""Work off the event loop, and the memory that waiting requests hold."""

import asyncio
import gc
import json
import threading
import time
import tracemalloc
import weakref

import pytest

from admission import workers
from tests.support.inprocess import soon
from tests.support.requests import CHAT, chat
from tests.support.wire import answer_raw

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


async def test_a_busy_loop_gets_turns_enough_for_a_new_request_between_two_large_bodies():
    turns = 0

    def take_a_long_turn():
        nonlocal turns, next_turn
        turns += 1
        time.sleep(0.01)
        next_turn = loop.call_soon(take_a_long_turn)

    loop = asyncio.get_running_loop()
    next_turn = loop.call_soon(take_a_long_turn)
    first, second = await asyncio.gather(*(workers.run(LARGE, lambda: turns) for _ in range(2)))
    next_turn.cancel()
    assert second - first >= 8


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
            for name in ("server/body", "jsonbody")
        ]
        await soon(lambda: _bytes_held(ours) < SMALL * 5, patience=2)
    finally:
        tracemalloc.stop()
        gc.enable()


def _bytes_held(filters):
    return sum(one.size for one in tracemalloc.take_snapshot().filter_traces(filters).traces)
