"""Real servers on loopback, with one thread each."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

LOOPBACK = "127.0.0.1"
START_SECONDS = 300
CHUNK = 64
# On a CPU, MLX would call a C++ compiler for each fused op.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "MLX_DISABLE_COMPILE": "1"}


def llama_servers():
    """Every llama-server in the prefixes of TAPGATE_LLAMA_BUILDS, by the name of its prefix."""
    prefixes = map(Path, filter(None, os.environ.get("TAPGATE_LLAMA_BUILDS", "").split(os.pathsep)))
    return {prefix.name: program for prefix in prefixes if (program := prefix / "bin/llama-server").exists()}


def is_b9222(program):
    """It gives wrong tokens when it drafts for several slots at once. Its --version does not give its number."""
    return b"3c585b3" in subprocess.run([program, "--version"], capture_output=True).stderr


def llama_server(program, model, *flags, depth=2, slots=1):
    draft = ["--spec-type", "draft-mtp", "--spec-draft-n-max", depth] if depth else []
    quiet = ["-t", 1, "--poll", 0, "--threads-http", 4, "--cache-ram", 0]
    return serving([program, "-m", model, "-c", 768 * slots, "-np", slots, "-ub", CHUNK, *quiet, *draft, *flags])


def mlx_server(folder):
    return serving([sys.executable, "-m", "mlx_lm", "server", "--model", folder, "--prefill-step-size", CHUNK])


@contextmanager
def serving(command):
    """Yields the URL once the server is healthy."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    url = f"http://{LOOPBACK}:{port}"
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        environment = os.environ | ENVIRONMENT | {"HOME": home, "HF_HOME": home}
        arguments = [*map(str, command), "--host", LOOPBACK, "--port", str(port)]
        process = subprocess.Popen(arguments, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {_end_of(log)}")
                time.sleep(0.1)
            yield url
            if process.poll() is not None:
                raise RuntimeError(f"the server died with code {process.returncode}: {_end_of(log)}")
        finally:
            process.kill()
            process.wait()


def _end_of(log):
    log.seek(0)
    return log.read()[-4000:].decode(errors="replace")


def _healthy(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False
