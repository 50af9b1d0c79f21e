"""What a server does with a fixed script, reduced to what the proxy's promises rest on.

`make test` holds each stand-in to its recording, and tests/real holds the real server to the same.
With RECORD=1 in the environment, tests/real writes the recording instead.
"""

import json
import os
import re

from tests.contract.requests import generates, request_for
from tests.support.requests import DATA, chat
from tests.support.servers import words

LENGTH = 512
_SIGNS = {
    "/health": "status",
    "/api/version": "version",
    "/api/ps": "context_length",
    "/props": "n_ctx",
    "/v1/models": "owned_by",
    "/server_info": "max_req_input_len",
    "/v2/health/ready": "ready",
}
_BILL = "prompt_tokens|input_tokens|prompt_eval_count|tokens_evaluated"
_OUTPUT = "completion_tokens|output_tokens|eval_count|tokens_predicted"
_HISTORY = [{"role": role, "content": words(200)} for role in ("user", "assistant", "user")]
_ENDLESS = {"ignore_eos": True, "raw": True}


def _last(names, reply):
    """The last value under any of these keys, which in a stream is the final one."""
    found = re.findall(rf'"(?:{names})": ?("[^"]*"|\w+)', reply.body.decode())
    return json.loads(found[-1]) if found and reply.status == 200 else None


def play(server, paths, switches=(), only=None):
    """`only` names the one step to take, where the model behind the routes is not real."""

    def post(name, path, body, names=_BILL):
        if only not in (None, name):
            return
        reply = server.post(path, body)
        found, cached = _last(names, reply), _last("cache_read_input_tokens", reply)
        heard[f"{name} {path}"] = [reply.status, found and found + (cached or 0)]

    heard = {}
    for path in paths:
        post("short", path, request_for(path, words(100)))
        post("long", path, request_for(path, words(LENGTH + 200), switches=switches))
        if generates(path):
            post("stream", path, request_for(path, words(100), stream=True))
        if path.endswith("/chat"):
            post("history", path, request_for(path, "") | chat(messages=_HISTORY))
            post("uncut", path, request_for(path, words(LENGTH)) | {"truncate": False})
        if path.endswith(("/generate", "/completion")):
            body = request_for(path, words(LENGTH - 5), limit=9) | _ENDLESS
            body["options"] = {"num_predict": 9, "temperature": 0}
            post("slide", path, body, _OUTPUT)
    for path, name in _SIGNS.items():
        reply = server.get(path)
        heard[f"GET {path}"] = [reply.status, _last(name, reply)]
    return heard


def recorded(name):
    return json.loads((DATA / "recordings" / f"{name}.json").read_text())


def paths_in(recording):
    return [step.split()[1] for step in recording if step.startswith("short")]


def check_real(name, server, *script, **options):
    heard = play(server, *script, **options)
    if os.environ.get("RECORD"):
        lines = (f" {json.dumps(step)}: {json.dumps(found)}" for step, found in heard.items())
        (DATA / "recordings" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert heard == recorded(name)
