import random

import pytest

from admission.proof.datasets.finder import RecordSearch, digest_of, texts_of

_RANDOM = random.Random(0)
A, B, C, D = (_RANDOM.randbytes(60).hex() for _ in range(4))
FORM = "Please read the following passage with care, and then answer. "


def owner(records, prompt):
    named = {digest_of(texts_of(one)): one for one in records}
    match = RecordSearch(map(texts_of, records)).owner(texts_of(prompt))
    return match and (named[match.digest], match.share)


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
