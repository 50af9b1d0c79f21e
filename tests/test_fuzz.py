"""Our parsers give a result or a refusal for any input. `make fuzz` tries many more."""

import contextlib
import gzip
import os
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from admission.apis import fingerprint
from admission.apis.common import CHAT
from admission.apis.replies import ReplyScanner
from admission.apis.skeleton import skeletons
from admission.core.errors import BadSetting, Refusal
from admission.core.job import ExpansionLimit
from admission.core.jsonbody import parse_object
from admission.proof.datasets import samples
from admission.proof.datasets.datafile import Layout, open_data
from admission.proof.datasets.finder import RecordSearch
from admission.proof.datasets.records import Reading
from admission.proof.ledger.ledger import Ledger
from admission.proof.verdict import terminal
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.page import page
from admission.proof.verdict.report import Report
from admission.server.searching import wordings
from tests.apis.test_replies import REPLIES
from tests.support import agents
from tests.support.arbitrary import damaged
from tests.support.requests import DATA, decision

EXAMPLES = settings(max_examples=int(os.environ.get("FUZZ", "60")))
BODIES = [agents.codex(), agents.claude_code(), agents.openai_agent(), decision({"a": 1}, 3)]
ROWS = [
    *BODIES,
    {"instruction": "a", "input": "b", "history": [["c", "d"]], "tools": "[]"},
    {"conversations": [{"from": "human", "value": "a"}], "data": [{"text": "b"}]},
    {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}},
    {"doc_id": 0, "arguments": {"gen_args_0": {"arg_0": ["[]"], "arg_1": " a"}}},
]
FIELDS = ("messages", "input", "prompt", "tools", "system", "state", "questions")
LEDGER = b"".join((DATA / f"ledger-v{n}.jsonl").read_bytes() for n in (2, 3)).splitlines()


@st.composite
def mangled(draw, sound):
    raw = bytearray(draw(sound))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(raw)))
        inserted = st.binary(max_size=3) | st.sampled_from(
            [b'"', b"\n", b"\r", b",", b"\t", b"9" * 5000]
        )
        raw[at : at + draw(st.integers(0, 9))] = draw(inserted)
    return bytes(raw)


@contextlib.contextmanager
def saved(name, raw):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(BadSetting):
        (path := Path(folder, name)).write_bytes(raw)
        yield str(path)


@EXAMPLES
@given(mangled(damaged(BODIES)) | damaged(BODIES))
@example(b'{"images": ["a", "b"]}')
def test_bodies(raw):
    with contextlib.suppress(Refusal):
        body = parse_object(raw)
        assert len(fingerprint.fingerprints(body, FIELDS)) == len(wordings(body, FIELDS))
        for skeleton in skeletons(body, FIELDS[:5], ExpansionLimit()):
            assert len(skeleton.unread(skeleton.missing_from(""))) >= skeleton.marker_count


@EXAMPLES
@given(
    mangled(st.sampled_from([one[2].encode() for one in REPLIES.values()])),
    st.booleans(),
    st.integers(1, 99),
)
def test_replies(raw, streamed, size):
    def scan(data, step, encoding=""):
        scanner = ReplyScanner(CHAT, streamed=streamed, encoding=encoding)
        for at in range(0, len(data), step):
            scanner.feed(data[at : at + step])
        return scanner.answered()

    assert scan(raw, 1 << 20) == scan(raw, size) == scan(gzip.compress(raw), size, "gzip")


@EXAMPLES
@given(
    st.tuples(st.just("a.jsonl"), mangled(damaged(ROWS)) | damaged(ROWS))
    | st.tuples(
        st.sampled_from(["a.csv", "a.tsv"]), mangled(st.just(b'text,n\t\n"a, ""b""",1\n c,2\n'))
    ),
    st.sampled_from(
        [{}, {"template": "{text} {data[0].text}"}, {"jinja": "{{ text }}"}, {"fields": ["text"]}]
    ),
    st.builds(Layout, st.booleans(), st.none(), st.sampled_from([None, "data"])),
)
def test_data_files(file, how, layout):
    with saved(*file) as name, open_data(name, 1 << 20, layout) as data:
        for number, row in data.rows():
            record = Reading(**how).record(number, row)
            assert record.fault or record.body is not None
            with contextlib.suppress(Refusal):
                RecordSearch([Reading(**how).searchable(row)]).sighting([b"a" * 30])
            if isinstance(row, dict) and samples.is_sample(row):
                for asked in samples.requests_of(row):
                    fingerprint.fingerprints(asked.body, asked.body)


@EXAMPLES
@given(st.integers(0, len(LEDGER) - 1), st.data())
def test_ledgers(at, data):
    line = data.draw(mangled(st.just(LEDGER[at])) | damaged([parse_object(LEDGER[at])]))
    with saved("run.jsonl", b"\n".join([*LEDGER[:at], line, *LEDGER[at + 1 :]])) as name:
        report = Report(Evidence.of(Ledger.read([name])))
        assert report.as_json({})["ok"] == terminal.lines(report)[-1].startswith(
            "This run was whole"
        )
        assert page(report, {}).startswith("<!doctype html>")
