"""One list of texts serves the skeleton, the fingerprints and the search for records."""

import json

import pytest

from admission.apis.fields import FIELDS
from admission.apis.fingerprint import fingerprints
from admission.apis.skeleton import skeletons
from admission.backends.kinds import COUNTED_APIS
from admission.core.job import ExpansionLimit
from admission.core.jsonbody import leaves
from admission.server.searching import wordings
from tests.support.requests import DATA

EVERY_FIELD = sorted({(api.text_fields, name) for api in COUNTED_APIS for name in api.text_fields})
# Release 0.2.0 computed these, for ledgers of both versions.
STORED = json.loads((DATA / "fingerprints.json").read_text())


def test_every_field_of_every_api_is_described():
    assert {name for _, name in EVERY_FIELD} <= FIELDS.keys()


def body_with(text_fields, name, words):
    """A body with `words` in one field, beside whatever else makes it a request."""
    if "questions" in text_fields:
        return {"questions": "Why?", name: words}
    if "query" in text_fields or "queries" in text_fields:
        query = "query" if "query" in text_fields else "queries"
        if FIELDS[name].part.name == "DOCUMENTS":
            return {query: "Why?", name: words}
        if FIELDS[name].part.name == "QUERIES":
            return {name: words, "documents": "So."}
    if FIELDS[name].part.name == "PROMPTS":
        return {name: words}
    first = next(field for field in text_fields if FIELDS[field].part.name != "PREAMBLE")
    return {first: "Why?", name: words}


@pytest.mark.parametrize(("text_fields", "name"), EVERY_FIELD)
def test_a_text_in_any_field_is_marked_and_fingerprinted(text_fields, name):
    body = body_with(text_fields, name, "some words")
    (skeleton,) = skeletons(body, text_fields, ExpansionLimit())
    assert b"some words" not in skeleton.payload
    assert (name,) in [marked.path for marked in skeleton.marked]
    other = body_with(text_fields, name, "other words")
    assert fingerprints(body, text_fields) != fingerprints(other, text_fields)


def test_the_search_sees_the_texts_of_each_prompt():
    body = {"system": "Be brief.", "prompt": ["one", "two"], "temperature": "not a text"}
    found = wordings(body, ("system", "prompt"))
    texts = [set(leaves(wording.texts)) for wording in found]
    assert texts == [{"Be brief.", "one"}, {"Be brief.", "two"}]


@pytest.mark.parametrize("case", STORED, ids=lambda case: case["name"])
@pytest.mark.parametrize("version", [1, 2])
def test_stored_fingerprints_still_match(case, version):
    assert fingerprints(case["body"], case["fields"], version) == case[f"version {version}"]
