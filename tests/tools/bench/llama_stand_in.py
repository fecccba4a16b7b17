"""Plays llama-bench or llama-server, by the name that it is run under, and logs what it is asked."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PROGRAM = Path(sys.argv[0])
FAULT = os.environ.get("STAND_IN_FAULT", "")


def flag(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def log(**entry):
    with (PROGRAM.parent / "log.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)


def bench():
    if FAULT == "garbage":
        return print("| model | t/s |")
    tests = [
        {"build_commit": "abc1234", "backends": "CPU", "n_prompt": prompt, "n_gen": tokens, "n_depth": int(depth)}
        | {"samples_ts": [1000.0, 3000.0, 2000.0] if prompt else [100.0 - int(depth)]}
        for depth in flag("-d").split(",")
        for prompt, tokens in ((int(flag("-p")), 0), (0, int(flag("-n"))))
        if prompt or tokens
    ]
    print(json.dumps(tests))


class Handler(BaseHTTPRequestHandler):
    loading = True

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        loading, Handler.loading = Handler.loading, False
        self.answer(503 if loading else 200, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        log(request=request)
        if self.headers["Authorization"] != f"Bearer {os.environ['LLAMA_API_KEY']}":
            return self.answer(401, {"error": "Invalid API Key"})
        if FAULT == "refuses":
            return self.answer(400, {"error": "too long"})
        if FAULT == "aborts":
            os._exit(6)
        depth = int(flag("--spec-draft-n-max", 0))
        timings = {"prompt_per_second": 800.0 - 100 * depth, "predicted_per_second": 80.0 + 10 * depth}
        if depth and FAULT != "no drafts":
            timings |= {"draft_n": 8, "draft_n_accepted": 6}
        self.answer(200, {"timings": timings})


if __name__ == "__main__":
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "llama.cpp", "config.ini")
    flags = [key for key in os.environ if key.startswith(("LLAMA_ARG", "GGML_"))] + [str(config)] * config.exists()
    log(argv=[PROGRAM.name, *sys.argv[1:]], pid=os.getpid(), flags=flags)
    if FAULT == "no model":
        sys.exit("failed to load model")
    if PROGRAM.name == "llama-bench":
        bench()
    else:
        HTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
