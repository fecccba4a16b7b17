"""A llama-server of our own, on loopback, for as long as it is needed."""

import http.client
import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tapgate.model.errors import BadInput

LOOPBACK = "127.0.0.1"
START_SECONDS = 600
REQUEST_SECONDS = 1800


class LlamaFailed(BadInput):
    """One of llama.cpp's programs gave no figures."""

    @staticmethod
    def with_log(what: str, log: bytes) -> "LlamaFailed":
        return LlamaFailed("\n  ".join([what, *log.decode(errors="replace").strip().splitlines()[-5:]]))


@dataclass(frozen=True)
class Server:
    port: int
    key: str  # no other process can use the server

    def ask(self, path: str, body: dict[str, Any] | None = None, seconds: float = REQUEST_SECONDS) -> tuple[int, bytes]:
        """http.client follows no redirect and uses no proxy, so nothing leaves the machine."""
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=seconds)
        try:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def timings(self, prompt: list[int], tokens: int) -> dict[str, Any]:
        """The server's own timings of a greedy completion."""
        body = {
            "prompt": prompt,
            "n_predict": tokens,
            "temperature": 0.0,
            "top_k": 1,
            "repeat_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "cache_prompt": False,  # some builds abort when they reuse a recurrent model's whole prompt
            "response_fields": ["timings"],
        }
        status, answer = self.ask("/completion", body)
        if status != http.HTTPStatus.OK:
            raise LlamaFailed(f"llama-server answered {status}: {answer[:300].decode(errors='replace')}")
        return json.loads(answer)["timings"]


@contextmanager
def serving(command: list[str], environment: dict[str, str]) -> Iterator[Server]:
    """Start the server on a free port, wait for its model, and stop it at the end."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        server = Server(probe.getsockname()[1], secrets.token_hex(16))
    command = [*command, "--host", LOOPBACK, "--port", str(server.port)]
    environment = environment | {"LLAMA_API_KEY": server.key}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _wait_until_ready(server, process)
            yield server
        except (OSError, http.client.HTTPException) as error:
            log.seek(0)
            raise LlamaFailed.with_log(f"llama-server failed: {error}", log.read()) from error
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise ChildProcessError(f"it ended with code {process.returncode}")
        with suppress(OSError, http.client.HTTPException):
            if server.ask("/health", seconds=5)[0] == http.HTTPStatus.OK:
                return
        time.sleep(0.1)
    raise TimeoutError(f"it was not ready after {START_SECONDS} s")
