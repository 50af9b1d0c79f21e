"""The proxy in its own process, as users run it, and a client that sends just what it is given."""

import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
COMMAND = [str(Path(sys.executable).with_name("admission-proxy"))]
PATIENCE = 60


def clean_env(**extra):
    foreign = ("ADMIT_", "SHIM_", "VLLM_SPYRE_", "SENDNN_", "NOTIFY_SOCKET")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    # The stand-ins for the later shims import each other.
    return {**kept, "PYTHONPATH": str(ROOT), **extra}


def run(*arguments, env=None, stdin=b""):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(
        command, env=clean_env(**(env or {})), input=stdin, capture_output=True, timeout=300
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def free_port():
    """Below the ports that the system hands out, so that no connection takes it meanwhile."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return self.headers["X-Admission-Code"]

    @property
    def outcome(self):
        return self.status, self.code

    @property
    def total(self):
        return int(self.headers["X-Admission-Total-Tokens"])

    @property
    def longest(self):
        return int(self.headers["X-Admission-Prompt-Tokens"])

    @property
    def message(self):
        error = self.json["error"]
        if isinstance(error, dict):
            return error["message"]
        return self.json["detail"]["message"] if "detail" in self.json else error


class Endpoint:
    def __init__(self, url):
        self.url = url
        self.port = urlsplit(url).port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, method, path, body=None, headers=None):
        connection = self.connect()
        try:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.send("GET", path, None, headers)

    def post(self, path, body, headers=None):
        payload = json.dumps(body).encode() if isinstance(body, dict | list) else body
        return self.send(
            "POST", path, payload, {"Content-Type": "application/json", **(headers or {})}
        )

    def metric(self, name, key="", **labels):
        page = self.get("/metrics", {"X-Api-Key": key}).body.decode()
        families = text_string_to_metric_families(page)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Proxy(Endpoint):
    def __init__(self, *flags, env=None, command=COMMAND):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed by stop)
        self.process = subprocess.Popen(
            [*command, "--port", "0", *map(str, flags)],
            env=clean_env(**(env or {})),
            stderr=self._log,
        )
        eventually(lambda: self.process.poll() is not None or '"listening"' in self.log_text())
        assert self.process.poll() is None, self.log_text()
        super().__init__(f"http://127.0.0.1:{self.events('listening')[0]['port']}")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log_text(self):
        return Path(self._log.name).read_text()

    def events(self, name):
        lines = map(json.loads, self.log_text().split("\n")[:-1])
        return [line for line in lines if line["event"] == name]

    def wait_ready(self):
        eventually(lambda: self.get("/readyz").status == 200)
        return self

    def wait_not_ready(self, naming=""):
        return eventually(
            lambda: naming in (why := self.get("/readyz").json.get("reason", "")) and why
        )
