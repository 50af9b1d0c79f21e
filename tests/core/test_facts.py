from admission.core import facts


def test_a_negative_fact_expires_and_a_positive_one_stays(monkeypatch):
    monkeypatch.setattr(facts, "NEGATIVE_SECONDS", -1)
    store = facts.Facts()
    store.put("missing", False)
    store.put("found", True)
    assert [store.get(key, "unknown") for key in ("missing", "found")] == ["unknown", True]


def test_the_oldest_fact_goes_when_the_store_is_full():
    store = facts.Facts(most=2)
    for key in "abc":
        store.put(key, key)
    assert [store.get(key) for key in "abc"] == [None, "b", "c"]
