import time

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
