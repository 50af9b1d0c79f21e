import json
import shlex
import signal
import subprocess
from urllib.parse import urlsplit

import psutil

from tests.support.proxy import COMMAND, PATIENCE, Endpoint, clean_env, run


def test_the_demo_shows_the_cut_the_refusal_an_answer_and_a_filled_limit():
    done = run("demo", env={"ADMIT_CAP": "1", "ADMIT_API_KEY": "of another deployment"})
    assert (done.returncode, done.stderr) == (0, "")
    for shown in (
        "canned",
        "the middle is gone",
        "refused, not trimmed",
        "_admission",
        "Max-Tokens: 1024",
    ):
        assert shown in done.stdout


def test_keep_prints_requests_that_work_and_leaves_nothing_behind():
    with subprocess.Popen(
        [*COMMAND, "demo", "--keep"], stdout=subprocess.PIPE, text=True, env=clean_env()
    ) as demo:
        try:
            lines = (shlex.split(line) for line in demo.stdout if line.startswith("curl -i"))
            for words in next(lines), next(lines):
                assert (
                    Endpoint(words[2]).post(urlsplit(words[2]).path, json.loads(words[-1])).status
                    == 200
                )
            children = psutil.Process(demo.pid).children()
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(PATIENCE) == 0
    assert [child.is_running() for child in children] == [False, False]
