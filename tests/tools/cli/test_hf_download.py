import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tapgate.model.errors import Absent, BadInput
from tapgate.tools.cli.hf_download import choose, download

FILES = [
    "README.md",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-IQ4_XS.gguf",
    "m.f16.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
    "mmproj-BF16.gguf",
    "mtp-M-Q4_K_M.gguf",
    "A-Q8_0.gguf",
    "B-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("", ["M-Q4_K_M.gguf"]),
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("BF16", ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]),
        ("B-Q8_0.gguf", ["B-Q8_0.gguf"]),
    ],
)
def test_quant_picks_one_model(quant, chosen):
    assert choose("o/r", FILES, quant) == chosen


@pytest.mark.parametrize(
    ("files", "quant", "cause"),
    [
        (FILES, "Q4_XS", "no model that ends in Q4_XS.*M-IQ4_XS"),
        (FILES, "Q4_K", "no model that ends"),
        (FILES, "Q8_0", "several models.*A-Q8_0, B-Q8_0"),
        (["model.safetensors"], "", "no GGUF model"),
    ],
)
def test_no_guess_is_made(files, quant, cause):
    with pytest.raises(BadInput, match=cause):
        choose("o/r", files, quant)


DRAFTS = [f"{kind}-M-Q8_0.gguf" for kind in ("dflash", "eagle3", "dspark", "mtp")] + ["M-eagle3-Q8_0.gguf"]


@pytest.mark.parametrize("model", ["M-Q8_0.gguf", "M-MTP-Q8_0.gguf"])
def test_drafts_beside_a_model_are_left_out(model):
    assert choose("o/r", [*DRAFTS, model], "Q8_0") == [model]


def test_no_tag_falls_back_as_llama_cpp_does():
    models = ["M-Q4_K_M.gguf", "M-Q8_0.gguf", "M-BF16.gguf", "M-Q2_K.gguf"]
    assert [choose("o/r", [*DRAFTS, *models[first:]], "")[0] for first in range(4)] == models


def test_absent_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Absent, match=r"tapgate\[hf\]"):
        download("o/r")


class Hub(BaseHTTPRequestHandler):
    """The two endpoints that a download uses, for the one repository o/r."""

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        if path.startswith("/api/models/o/r/tree/"):
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]).encode()
        else:
            body = files.get(path.split("/", 5)[-1]) if path.startswith("/o/r/resolve/") else None
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_download_from_a_loopback_hub_then_offline(file, tmp_path):
    pytest.importorskip("huggingface_hub")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {f"Q4_K_M/{path.name}": path.read_bytes() for path in file.write_shards(tmp_path / "M-Q4_K_M", 20)}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {key: value for key, value in os.environ.items() if "HF_" not in key and "proxy" not in key.lower()}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}

    def check(name, **extra):
        command = [sys.executable, "-P", "-m", "tapgate.tools", "check", "--json", "-hf", name]
        done = subprocess.run(command, env=env | extra, capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout)

    try:
        code, online = check("o/r:q4_k_m")
        assert code == 0 and online["files"][0]["shards"] == 2 and online["files"][0]["can_draft"]
        assert check("o/r:Q4_K_M", HF_HUB_OFFLINE="1") == (0, online)
        assert check("o/r:Q8_0", HF_HUB_OFFLINE="1")[0] == 69
        code, absent = check("o/other")
        assert code == 2 and "does not exist" in absent["error"]
        code, malformed = check("not a repo")
        assert code == 2 and "OWNER/NAME" in malformed["error"]
    finally:
        server.shutdown()
        server.server_close()
