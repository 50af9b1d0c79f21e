"""Parsing, and the bounds on a body's depth and size."""

import json
import sys

import pytest

from admission.core import jsonbody
from admission.core.job import Caller, ExpansionLimit, Job
from admission.core.jsonbody import check_structure, encode, parse_object
from tests.support.refusals import refusal_from


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_depth_is_limited_in_every_encoding_that_the_servers_take(encoding):
    def body(depth):
        # In UTF-16, one byte of the first character is that of a quote.
        text = '{"b": [{}, "∀é\ud800"], ' + nested(depth).decode().removeprefix("{")
        return text.encode(encoding, "surrogatepass")

    assert parse_object(body(200)).keys() == {"a", "b"}
    message = refusal_from(parse_object, body(201)).message
    assert message == "The JSON is nested 201 levels deep; the limit is 200."


@pytest.mark.parametrize("bracket", [b"[", b"{"])
def test_depth_is_found_from_either_bracket_alone(bracket):
    check_structure(bracket * 200)
    assert "201 levels" in refusal_from(check_structure, bracket * 201).message


@pytest.mark.parametrize("before", ["", "\\", '"', '\\"', "\\\\"])
def test_brackets_in_a_string_are_not_structure_and_those_after_it_are(before):
    text = json.dumps(before + "[" * 300 + before).encode()
    assert parse_object(b'{"a":%s}' % text)
    assert (
        "levels deep"
        in refusal_from(parse_object, b'{"a":%s,"b":%s}' % (text, nested(200))).message
    )


@pytest.mark.parametrize(
    ("raw", "nodes"),
    [(b"[1,2,3,4]", 4), (b'{"a":1,"b":[2]}', 5), (b"[[],[],[1]]", 6), (b'"a" "b" "c"', 3)],
)
def test_the_number_of_keys_and_values_is_limited(monkeypatch, raw, nodes):
    monkeypatch.setattr(jsonbody, "MAX_NODES", nodes)
    check_structure(raw)
    monkeypatch.setattr(jsonbody, "MAX_NODES", nodes - 1)
    message = refusal_from(check_structure, raw).message
    assert message == f"The JSON has {nodes} or more keys and values; the limit is {nodes - 1}."


def test_a_long_text_is_one_value(monkeypatch):
    monkeypatch.setattr(jsonbody, "MAX_NODES", 1)
    assert check_structure(b'"a, b, c: d"') is None


def test_only_an_object_is_a_body():
    assert refusal_from(parse_object, b"[]").message == "The request body must be a JSON object."
    assert refusal_from(parse_object, b"{").message.startswith("The request body is not JSON: ")
    assert parse_object(b'{"a": 1, "a": 2}', lambda pairs: dict(reversed(pairs))) == {"a": 1}


@pytest.mark.parametrize(("raw", "parsed"), [(b'{"a":1}', {"a": 1}), (b"[1]", {}), (b"<html>", {})])
def test_what_a_server_sends_is_an_object_or_nothing(raw, parsed):
    assert jsonbody.object_or_empty(raw) == parsed


def test_a_lone_surrogate_is_forwarded_as_it_came_and_never_tokenized():
    assert encode({"a": "é\ud800"}) == '{"a":"é\\ud800"}'.encode()
    assert jsonbody.utf8("é") == b"\xc3\xa9"
    message = refusal_from(jsonbody.utf8, "\ud800").message
    assert message == "The prompt holds a lone surrogate, which is not valid Unicode."


def test_encoded_objects_are_merged():
    assert jsonbody.merged(b'{"a":{}}', b"{}", b'{"b":2}') == b'{"a":{},"b":2}'


def test_only_a_very_large_body_is_charged_for_its_parsing():
    assert jsonbody.parsing_charge(1000) == 0
    assert jsonbody.parsing_charge(2**26) == 14 * 2**26 - 2**29


def test_leaves_and_footprint_reach_every_part():
    value = {"key": ["text", {"other": None}]}
    assert list(jsonbody.leaves(value)) == ["text", None]
    parts = value, "key", value["key"], "text", value["key"][1], "other", None
    assert jsonbody.footprint(value) == sum(map(sys.getsizeof, parts))


def test_a_request_may_expand_in_proportion_to_its_size():
    expansion_limit = ExpansionLimit(request_bytes=10)
    expansion_limit.spend(2**20)
    expansion_limit.spend(640)
    assert refusal_from(expansion_limit.spend, 1).message == (
        "The request repeats so much for each of its prompts that it expands to over 1049216 "
        "bytes, the limit for its size. Send fewer prompts at once."
    )


def test_a_job_keeps_all_else_when_its_prompts_change():
    assert Job(["a"], "field", model="m").with_prompts([1]) == Job([1], "field", model="m")


def test_a_test_of_the_proxys_own_borrows_only_a_clients_key():
    client = Caller("model", headers={"a": "b"}, brings_key=True, is_client=True)
    tester = client.for_a_test()
    assert (tester.model, tester.is_client) == (None, False)
    assert (tester.headers, tester.brings_key) == ({"a": "b"}, True)
    assert tester.lifetime is client.lifetime
