"""The same two records, as people really have them."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from tests.support.inprocess import run
from tests.support.requests import CHAT_OVERHEAD, chat
from tests.support.servers import tokens, words

TEXTS = {"q1": 'Größe; "東京",\tsecond\nline', "q2": words(70_000)}
ROWS = [{"name": name, "context": text} for name, text in TEXTS.items()]
TEMPLATE = ("--template", "{context}", "--id-field", "name")


def table(delimiter, before="", after=""):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["name", "context"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return (before + text.getvalue() + after).encode()


def lines(wrap):
    return "\n".join(json.dumps(wrap(name, text)) for name, text in TEXTS.items()).encode()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), stored := io.BytesIO())
    return stored.getvalue()


def anthropic(name, text):
    return {"custom_id": name, "params": chat(text, max_tokens=1)}


def share_gpt(name, text):
    return {"id": name, "conversations": [{"from": "human", "value": text}]}


FILES = {
    "rows.jsonl": (lines(lambda name, text: {"name": name, "context": text}), TEMPLATE),
    "rows.json": (json.dumps(ROWS, indent=2).encode("utf-8-sig"), TEMPLATE),
    "rows.csv": (table(","), TEMPLATE),
    "excel.CSV": (table(";", "\ufeff", ";\r\n\r\n"), TEMPLATE),
    "hinted.csv": (table(";", "sep=;\r\n"), TEMPLATE),
    "rows.tsv.gz": (gzip.compress(table("\t"), mtime=0), TEMPLATE),
    "rows.parquet": (as_parquet(ROWS), TEMPLATE),
    "chats.parquet": (as_parquet([chat(text, id=name) for name, text in TEXTS.items()]), ()),
    "sharegpt.json": (json.dumps([share_gpt(*one) for one in TEXTS.items()]).encode(), ()),
    "anthropic.jsonl": (lines(anthropic), ()),
    "anthropic.json": (
        json.dumps({"requests": [anthropic(*one) for one in TEXTS.items()]}, indent=1).encode(),
        (),
    ),
    "azure.jsonl": (
        lines(
            lambda name, text: {"custom_id": name, "url": "/chat/completions", "body": chat(text)}
        ),
        (),
    ),
    "mistral.jsonl": (lines(lambda name, text: {"custom_id": name, "body": chat(text)}), ()),
    "bedrock.jsonl": (lines(lambda name, text: {"recordId": name, "modelInput": chat(text)}), ()),
    "gemini.jsonl": (
        lines(
            lambda name, text: {"key": name, "request": {"contents": [{"parts": [{"text": text}]}]}}
        ),
        (),
    ),
}


@pytest.fixture
def check(vllm, tmp_path):
    def check(name, content, *flags):
        (tmp_path / name).write_bytes(content)
        return run("check", tmp_path / name, "--upstream", vllm.url, *flags)

    return check


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_ids_and_counts(check, name):
    content, flags = FILES[name]
    done = check(name, content, "--json", *flags)
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (1, "")
    assert [(one["custom_id"], one["prompt_tokens"], one["admit"]) for one in found] == [
        ("q1", CHAT_OVERHEAD + tokens(TEXTS["q1"]), True),
        ("q2", CHAT_OVERHEAD + 70_000, False),
    ]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("latin.csv", "name,context\nq,Größe".encode("cp1252"), "not UTF-8"),
        ("wide.tsv", table("\t").decode().encode("utf-16"), "not UTF-8"),
        ("twice.csv", b"context,context\na,b", "two columns named 'context'"),
        ("open.csv", b'name,context\nq1,"never closed\nq2,b', "from line 2"),
        ("titled.csv", b"My data\nname,context\nq1,a", "must be in the first row"),
        ("other.csv", b"name,passage\nq1,a", "no value for `context`"),
        ("broken.parquet", b"PAR1", "cannot read"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_an_ambiguous_file_gets_a_message_that_names_the_cause(check, name, content, named):
    done = check(name, content, *TEMPLATE)
    assert (done.returncode, named in done.stdout + done.stderr) == (2, True)
