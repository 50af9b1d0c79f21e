"""The one timer that all the requests which await a reply share."""

import asyncio

import pytest

from admission.server.stalls import ReplyDeadlines


async def test_only_the_overdue_wait_times_out_and_its_task_goes_on():
    async def overdue():
        with pytest.raises(TimeoutError):
            await deadlines.wait(asyncio.Event().wait(), 0.01)
        answered.set()
        return asyncio.current_task().cancelling()

    deadlines, answered = ReplyDeadlines(), asyncio.Event()
    assert await asyncio.gather(deadlines.wait(answered.wait(), 3600), overdue()) == [True, 0]


@pytest.mark.parametrize("also_overdue", [False, True])
async def test_a_client_that_leaves_is_not_taken_for_a_timeout(also_overdue):
    async def reply():
        try:
            if not also_overdue:
                waiting.cancel()
            await asyncio.Event().wait()
        finally:
            if also_overdue:
                waiting.cancel()

    waiting = asyncio.create_task(ReplyDeadlines().wait(reply(), 0.01 if also_overdue else 3600))
    with pytest.raises(asyncio.CancelledError):
        await waiting
