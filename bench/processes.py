"""Servers in processes of their own, and what they use."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psutil

ROOT = Path(__file__).parents[1]
SHIM = ROOT / "shim/reference_shim.py"
_START_SECONDS = 300
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


class Server:
    """A command with `{port}` somewhere in it, running for the length of a `with` block."""

    def __init__(
        self, *command: object, ready: str, env: Mapping[str, str] | None = None, port: int = 0
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [str(word).replace("{port}", str(self.port)) for word in command]
        self._ready = ready
        self.log = subprocess.DEVNULL
        self._env = {
            name: value for name, value in os.environ.items() if not name.startswith("ADMIT_")
        }
        self._env |= env or {}

    def __enter__(self) -> Self:
        self.start()
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.get(self._ready)
            except OSError:
                time.sleep(0.01)
            else:
                return self
        self.__exit__()
        raise RuntimeError(f"did not become ready: {' '.join(self._command)}")

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.kill()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command, env=self._env, stdout=subprocess.DEVNULL, stderr=self.log
        )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=10) as reply:
            return str(reply.read().decode())

    def megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def processor_seconds(self) -> float:
        used = psutil.Process(self.process.pid).cpu_times()
        return used.user + used.system

    def metric(self, name: str) -> float:
        return float(self.get("/metrics").partition(f"\n{name} ")[2].split()[0])

    def open_files(self) -> int:
        return psutil.Process(self.process.pid).num_fds()


def python(*arguments: object, ready: str = "/health") -> Server:
    return Server(sys.executable, *arguments, ready=ready)


def proxy(upstream: str, *flags: object, ready: str = "/readyz") -> Server:
    return python(
        "-m", "admission", "--port", "{port}", "--upstream", upstream, *flags, ready=ready
    )
