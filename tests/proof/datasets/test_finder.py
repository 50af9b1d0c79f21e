import hashlib
import random

import pytest

from admission.proof.datasets.finder import RecordSearch
from admission.proof.datasets.recordtexts import searchable, texts_of

_RANDOM = random.Random(0)
A, B, C, D = (_RANDOM.randbytes(60).hex() for _ in range(4))
FORM = "Please read the following passage with care, and then answer. "


def owner(records, prompt):
    """A record that is a list stands for so many named fields."""
    by_digest = {}
    for record in records:
        named = dict(enumerate(record if isinstance(record, list) else [record]))
        found = searchable({}, named)
        by_digest[found.digests[0]] = found, record
    sighting = RecordSearch(found for found, _ in by_digest.values()).sighting(texts_of(prompt))
    return sighting and (by_digest[sighting.digest][1], sighting.share)


@pytest.mark.parametrize(
    ("records", "prompt", "expected"),
    [
        ([A, B], f"{A} yes {B} ?", (B, 1)),
        ([A, B], f"{B} yes {A} ?", (A, 1)),
        ([A, B], C, None),
        ([A, A + B], A + B, (A + B, 1)),
        ([A, A + B], A + "?", (A, 1)),
        ([B, A + B + C], A + B + C, (A + B + C, 1)),
        ([A, "blue"], f"{A} blue", (A, 1)),
        ([A + B], B, (A + B, 0.5)),
        ([A + B + C + D], A + D, (A + B + C + D, 0.5)),
        ([FORM + A, FORM + B], FORM + C, None),
        ([FORM + A + FORM, FORM + B + FORM], FORM + B + FORM, (FORM + B + FORM, 1)),
        ([[A, B], [A, C]], f"{C} {A}", ([A, C], 1)),
        ([[A, B], [A, C]], f"{A[60:]} {C}", ([A, C], 0.75)),
        ([[A, str(n) * 3] for n in range(10, 40)], f"{A} 232323", ([A, "232323"], 1)),
    ],
    ids=range(14),
)
def test_which_record_owns_a_prompt(records, prompt, expected):
    assert owner(records, prompt) == expected


def test_a_cut_at_any_point_is_never_whole():
    for lost in range(1, len(A)):
        for prompt in A[lost:], A[:-lost], A[: lost - 1] + A[lost:]:
            assert owner([A, B], f"<{prompt}>") != (A, 1)


def test_a_text_that_every_prompt_ends_with_does_not_hand_it_to_an_example():
    records = [[A + B, FORM], [C, FORM]]
    assert owner(records, f"{A}{B} {FORM} yes {C} {FORM}") == ([C, FORM], 1)


def test_the_digest_of_named_texts_is_that_of_ledger_version_2():
    found = searchable({"q": "a \\n b", "context": A}, {"q": "a \\n b", "ok": [True, None, 7]})
    assert found.digests[-1] == hashlib.sha256(b"a\\nb True 7").hexdigest()[:32]
