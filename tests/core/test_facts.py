import asyncio
import contextlib
import time
import weakref
from functools import partial
from types import SimpleNamespace

from admission.core import facts
from tests.support.proxy import eventually

LIFETIME_SECONDS = facts.LIFETIME_SECONDS


def test_a_change_is_noticed_within_the_time_that_the_manual_promises():
    assert LIFETIME_SECONDS < 30


def test_every_fact_expires_and_a_negative_one_sooner(monkeypatch):
    store, lasting = facts.Facts(), facts.Facts(seconds=facts.LASTING)
    monkeypatch.setattr(facts, "NEGATIVE_SECONDS", -1)
    store.put("missing", False)
    store.put("zero", 0)
    monkeypatch.setattr(facts, "LIFETIME_SECONDS", 1e-9)
    store.put("old", True)
    lasting.put("old", True)
    assert [store.get(key, "gone") for key in ("missing", "zero", "old")] == ["gone", 0, "gone"]
    assert lasting.get("old")


def test_facts_expire_together(monkeypatch):
    monkeypatch.setattr(facts, "LIFETIME_SECONDS", 0.5)
    store = facts.Facts()
    store.put("first", 1)
    time.sleep(0.25)
    if store.get("first"):
        store.put("derived", 2)
    eventually(lambda: not store.get("first"))
    assert store.get("derived") is None


def test_the_oldest_fact_goes_when_the_store_is_full():
    store = facts.Facts(most=2)
    for key in "abc":
        store.put(key, key)
    assert [store.get(key) for key in "abc"] == [None, "b", "c"]


def test_a_fact_lasts_to_the_end_of_its_period_and_a_negative_one_less(monkeypatch):
    def facts_at(seconds):
        clock.now = 1000 + seconds
        return {key for key in ("yes", "no", "none") if store.get(key, "gone") != "gone"}

    clock = SimpleNamespace(now=1000)
    monkeypatch.setattr(facts, "time", SimpleNamespace(monotonic=lambda: clock.now))
    store = facts.Facts(seconds=30)
    facts_at(35)
    for key, fact in ("yes", True), ("no", False), ("none", None):
        store.put(key, fact)
    assert facts_at(44) == {"yes", "no", "none"}
    assert facts_at(46) == facts_at(59) == {"yes"}
    assert facts_at(61) == set()


async def test_requests_that_need_one_fact_share_one_call():
    async def ask():
        calls.append("asked")
        await asyncio.sleep(0)
        return len(calls)

    calls = []
    store = facts.Facts()
    assert await asyncio.gather(store.learn("a", ask), store.learn("a", ask)) == [1, 1]
    assert await store.learn("a", ask) == 1
    store.forget()
    assert await store.learn("a", ask) == 2


async def test_a_slow_call_holds_up_no_other_fact():
    async def ask():
        return await store.learn("inner", partial(asyncio.sleep, 0, "found"))

    store = facts.Facts()
    assert await asyncio.wait_for(store.learn("outer", ask), 10) == "found"


def test_the_store_holds_1024_facts_unless_it_is_told_otherwise():
    store = facts.Facts()
    for key in range(1025):
        store.put(key, key)
    assert (store.get(0), store.get(1)) == (None, 1)


async def test_nothing_is_kept_of_a_fact_that_could_not_be_learnt():
    class Key:
        pass

    async def fail():
        raise LookupError

    store = facts.Facts()
    key = Key()
    still_there = weakref.ref(key)
    with contextlib.suppress(LookupError):
        await store.learn(key, fail)
    del key
    assert still_there() is None
